"""Pixel diffusion as in DDAE (Xiang et al.): a UNet learns to turn noise into unlabelled images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from moediff.data.grids import make_grid
from moediff.data.images import samples_to_bytes
from moediff.data.stream import Batch, Example
from moediff.diffusion.augmentation import Augmentation
from moediff.diffusion.objective import Condition
from moediff.engine.models import Models
from moediff.engine.recipe_outputs import Preview
from moediff.errors import UserError
from moediff.recipes.denoise.presets import PixelConfig
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.recipes.start import Start
from moediff.recipes.training_data.examples import NoisedExamples
from moediff.seeding import random_stream

PREVIEW_COLUMNS = 10


class PixelRecipe(DenoisingRecipe):
    """The denoising recipe with EDM's augmentation, and with real images in its previews."""

    config: PixelConfig
    defining_sections = (*DenoisingRecipe.defining_sections, "augment_probability")

    def set_up(self, start: Start, notes: Sequence[str]) -> None:
        super().set_up(start, notes)
        self.unaugmented = NoisedExamples(self.data, self.examples.held_out, 0, super().draw)
        self.class_names = None

    @classmethod
    def starting_point(cls, config: PixelConfig, trust_code: bool = False) -> Start:
        start = super().starting_point(config, trust_code)
        if config.augment_probability and not start.network.architecture["label_size"]:
            raise UserError(
                f"init_from {config.init_from} was built without augmentation, and cannot take its label. "
                "Set augment_probability to 0."
            )
        if config.augment_probability and start.config.objective.kind != "edm":
            raise UserError(
                "augment_probability is for objective.kind=edm. Set it to 0, or change the objective."
            )
        if start.config.sample.guidance != 1:
            raise UserError("A pixel model is unconditional, and cannot be guided. Remove sample.guidance.")
        return start

    def describe(self) -> list[str]:
        lines = super().describe()
        if self.config.augment_probability and self.config.data.flip:
            lines.append(
                "data.flip mirrors images without a label, so the augmentation's flip label says nothing."
            )
        return lines

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        drawn = super().draw(example, random)
        if self.config.augment_probability:
            augmentation = Augmentation.draw(random, self.config.augment_probability)
            drawn |= {"data": augmentation.apply(example["data"]), "augmentation": augmentation.label()}
        return drawn

    def condition(self, batch: Batch) -> Condition:
        augmentation = {"augmentation": batch["augmentation"]} if "augmentation" in batch else {}
        return super().condition(batch) | augmentation

    def held_out_example(self, number: int) -> Example:
        return self.unaugmented.held_out_example(number)

    def preview(self, model: Any) -> Preview:
        """Samples, and then as many real images."""
        count, seed = self.config.preview_images, self.config.seed
        # The bare module runs outside the engine's autocast.
        samples = self.image_maker(Models.behind(model).module).numbered_images(seed, range(count))
        picks = random_stream(seed, "preview").choice(
            len(self.data), min(count, len(self.data)), replace=False
        )
        real = samples_to_bytes(np.stack([self.data.read(int(index), None, 0)["data"] for index in picks]))
        return Preview(make_grid(np.concatenate([samples, real]), 1, columns=PREVIEW_COLUMNS))
