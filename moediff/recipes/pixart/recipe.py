"""PixArt (Chen et al.) learns to turn noise into captioned images, from scratch or from stored weights."""

from collections.abc import Sequence

from torch import Tensor

from moediff.checkpoint.reader import RangeReader
from moediff.families.pixart.training import PixArtInitialWeights
from moediff.recipes.denoising import DenoisingRecipe
from moediff.recipes.pixart.config import PixArtConfig
from moediff.recipes.pixart.start import Start
from moediff.recipes.tasks.text import TextTask


class PixArtRecipe(DenoisingRecipe):
    config: PixArtConfig

    def __init__(self, config: PixArtConfig, notes: Sequence[str] = ()) -> None:
        start = Start(config)
        self.base, config, network = start.stored, start.config, start.network
        config.sample.require_fit(config.objective, config.model.in_channels, True)
        task = TextTask(
            network, config.data, config.vae, config.text_encoder, start.constants, config.sample.prompts
        )
        super().__init__(config, network, task, config.prompt_dropout, [*notes, *start.notes])

    def initial_weights(self) -> RangeReader:
        fresh, stored = PixArtInitialWeights(self.build_model(), self.config.seed), self.base

        def read(name: str, start: int, stop: int) -> Tensor:
            return (stored.read if stored and name in stored.shapes else fresh)(name, start, stop)

        return read
