"""Sampling a user's recipe that has its own objective: only its `preview` knows how to make images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from moediff.diffusion.config import SampleConfig, SamplePrecision
from moediff.distributed.randomness import seed_globals
from moediff.engine.recipe_outputs import preview_images
from moediff.errors import UserError
from moediff.inference.generation import computing_in
from moediff.seeding import random_stream


@dataclass(frozen=True)
class PreviewMaker:
    """Stands in for an `ImageMaker`. The images come from one seeded call after another, with label 0."""

    recipe: Any
    model: Any
    device: torch.device
    settings: SampleConfig
    precision: SamplePrecision = "fp32"
    prompts: Sequence[int] = (0,)
    classes: Sequence[int] = ()
    _latest: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        free = {"num", "batch_size", "weights"}
        if self.settings.model_dump(exclude=free) != SampleConfig().model_dump(exclude=free):
            raise UserError(
                f"{type(self.recipe).__name__} samples by its own preview(), so --steps, --guidance and "
                "the solver's other options would have no effect. Leave them out."
            )

    def labels(self, seed: int, numbers: Sequence[int]) -> list[int]:
        return [0] * len(numbers)

    def numbered_images(self, seed: int, numbers: Sequence[int]) -> np.ndarray:
        count = len(next(iter(self._latest.values())) if self._latest else self._call(seed, 0))
        return np.stack([self._call(seed, number // count)[number % count] for number in numbers])

    def _call(self, seed: int, call: int) -> np.ndarray:
        if (seed, call) not in self._latest:
            seed_globals(random_stream(seed, "sample", call), on_gpu=self.device.type == "cuda")
            with torch.no_grad(), computing_in(self.precision, self.device):
                result = self.recipe.preview(self.model)
            if result is None:
                raise UserError(
                    f"{type(self.recipe).__name__} cannot be sampled. Give it a preview() of images."
                )
            self._latest.clear()
            self._latest[seed, call] = preview_images(result)
        return self._latest[seed, call]
