"""Pixel diffusion as in DDAE (Xiang et al.): a UNet learns to turn noise into unlabelled images."""

from collections.abc import Sequence

import numpy as np
import torch

from moediff.checkpoint.reader import RangeReader
from moediff.data.grids import make_grid
from moediff.data.images import samples_to_bytes
from moediff.data.stream import Batch, Example
from moediff.diffusion.augmentation import Augmentation
from moediff.diffusion.objective import Condition
from moediff.engine.recipe import Models, Preview
from moediff.models.dropout import SEED_LIMIT
from moediff.models.unet import initial_unet_weights
from moediff.recipes.denoising import DenoisingRecipe
from moediff.recipes.examples import NoisedExamples
from moediff.recipes.pixel.config import PixelConfig
from moediff.recipes.pixel.start import starting_point
from moediff.recipes.tasks.classes import ClassTask
from moediff.seeding import random_stream

PREVIEW_COLUMNS = 10


class PixelRecipe(DenoisingRecipe):
    config: PixelConfig
    defining_sections = ("model", "objective", "augment_probability")

    def __init__(self, config: PixelConfig, notes: Sequence[str] = ()) -> None:
        config, network, self.stored = starting_point(config)
        task = ClassTask(network, config.data, vae=None)
        super().__init__(config, network, task, 0, notes)
        self.unaugmented = NoisedExamples(task, self.examples.held_out, 0, super().draw)
        self.class_names = None

    def describe(self) -> list[str]:
        config, lines = self.config, super().describe()
        if stored := self.stored:
            lines.append(f"Start: the {stored.weights} weights of {stored.origin}")
            if stored.usage.objective != config.objective:
                lines.append(f"They were trained for another objective: {stored.usage.objective}")
        if config.augment_probability and config.data.flip:
            lines.append(
                "data.flip mirrors images without a label, so the augmentation's flip label says nothing."
            )
        return lines

    def initial_weights(self) -> RangeReader:
        return self.stored.read if self.stored else initial_unet_weights(self.build_model(), self.config.seed)

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        drawn = super().draw(example, random)
        drawn["dropout_seeds"] = np.array(random.integers(SEED_LIMIT), dtype=np.int32)
        if self.config.augment_probability:
            augmentation = Augmentation.draw(random, self.config.augment_probability)
            drawn |= {"data": augmentation.apply(example["data"]), "augmentation": augmentation.label()}
        return drawn

    def condition(self, batch: Batch) -> Condition:
        return {name: batch[name] for name in ("augmentation", "dropout_seeds") if name in batch}

    def held_out_example(self, number: int) -> Example:
        return self.unaugmented.held_out_example(number)

    def preview(self, models: Models, device: torch.device) -> Preview:
        """Samples, and then as many real images."""
        count, seed = self.config.preview_images, self.config.seed
        # The bare module runs outside the engine's autocast.
        samples = self.image_maker(models.module, device).numbered_images(seed, range(count))
        picks = random_stream(seed, "preview").choice(
            len(self.task), min(count, len(self.task)), replace=False
        )
        real = samples_to_bytes(np.stack([self.task.read(int(index), None, 0)["data"] for index in picks]))
        return Preview(make_grid(np.concatenate([samples, real]), 1, columns=PREVIEW_COLUMNS))
