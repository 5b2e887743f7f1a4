"""What recipes need of their data, whatever the network. So LCM or LoRA is written once for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from moediff.data.grids import make_grid
from moediff.data.source import Shape
from moediff.data.stream import Batch, Example
from moediff.data.vae import Vae
from moediff.diffusion.objective import Condition
from moediff.engine.outputs import Preview
from moediff.families.base.conditioning import Conditioning
from moediff.families.base.stored import StoredModel
from moediff.inference.generation import ImageMaker
from moediff.seeding import random_stream

PREVIEW_IMAGES = 40


class Task(ABC):
    """An example's `data` is an image in [-1, 1], or a latent's mean if it comes with a `deviation`."""

    conditioning: Conditioning
    vae: Vae | None
    fingerprint: str
    has_images: bool
    resolved: dict[str, Any]  # The config's sections with what the task has filled in, by name.
    class_names: list[str] | None = None
    constants: Mapping[str, Tensor] = {}
    buckets: np.ndarray | None = None  # For each sample, if they come in several shapes.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe(self) -> str:
        """For the log."""

    @abstractmethod
    def read(self, index: int, random: np.random.Generator | None, drop_probability: float) -> Example:
        """Without `random`, as the data hold it: not mirrored, and with its condition."""

    @abstractmethod
    def condition(self, batch: Batch) -> Condition: ...

    def prepare(self, run: Path, base: StoredModel | None) -> None:  # noqa: B027
        """Called once, before any use: fill in what depends on the run's checkpoints or on its base."""

    def pick_held_out(self, count: int) -> np.ndarray:
        """Up to `count` samples of one shape. Which ones depends on no seed."""
        return random_stream(0, "held out").choice(len(self), count, replace=False)

    def preview(self, maker: ImageMaker, seed: int) -> Preview | None:
        return Preview(make_grid(maker.numbered_images(seed, range(PREVIEW_IMAGES)), len(maker.prompts)))

    def sample_shape(self, example: Example) -> Shape:
        """Of what the network sees."""
        channels, height, width = example["data"].shape
        if self.vae is None or "deviation" in example:
            return channels, height, width
        downscale = self.vae.downscale
        return self.vae.module.config.latent_channels, height // downscale, width // downscale

    def clean_samples(self, batch: Batch) -> Tensor:
        if self.vae is None:
            return batch["data"]
        moments = (
            (batch["data"], batch["deviation"]) if "deviation" in batch else self.vae.moments(batch["data"])
        )
        return self.vae.latents(*moments, batch["latent_noise"])
