"""`moediff sample --condition`: choosing the conditions of each sample."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moediff.adapters.conditional.config import CONTROLNET
from moediff.data.grids import sheet
from moediff.errors import UserError, either
from moediff.inference.conditional.adapter_setup import ConditionedModel
from moediff.inference.conditional.condition_files import ConditionFiles
from moediff.inference.conditional.generation import as_bytes, conditioned_images
from moediff.inference.conditional.loading import AdaptedRun, Changes
from moediff.inference.generation import ImageMaker

GRID_COLUMNS, GRID_SAMPLES = 20, 10


@dataclass(frozen=True)
class ConditionRequest:
    images: Mapping[str, Path] = field(default_factory=dict)
    encoded: Mapping[str, Path] = field(default_factory=dict)
    withheld_steps: int = 0
    changes: Changes = field(default_factory=Changes)


@dataclass(frozen=True)
class ConditionedMaker(ImageMaker):
    """Samples go through every combination of conditions, and then on to the next prompt."""

    conditioned: ConditionedModel
    files: Mapping[str, ConditionFiles]
    withheld_steps: int

    @property
    def combinations(self) -> int:
        return math.prod(map(len, self.files.values()))

    def labels(self, seed: int, numbers: Sequence[int]) -> list[int]:
        return super().labels(seed, [number // self.combinations for number in numbers])

    def numbered_images(self, seed: int, numbers: Sequence[int]) -> np.ndarray:
        prompts = [self.prompts[label] for label in self.labels(seed, numbers)]
        condition = self.conditioning.encode(prompts, self.shape, self.device)
        features = {name: self._features(name, indices) for name, indices in self._picks(numbers).items()}
        return conditioned_images(
            self, self.conditioned, condition, features, self.noises(seed, numbers), self.withheld_steps
        )

    def record(self) -> dict[str, Any]:
        """What the samples depend on, beyond the model and the `sample` section."""
        controls = self.conditioned.setup.controls
        return {
            "conditions": {name: files.digest() for name, files in self.files.items()},
            "scales": _scales(self.conditioned),
            "cfg": {name: adapter.cfg for name, adapter in controls.enabled.items()},
            "withheld_steps": self.withheld_steps,
        }

    def grid(self, read: Callable[[int], np.ndarray], count: int) -> Image.Image:
        """A grid with a column for each combination. `read` returns any of the `count` samples."""
        shown = range(min(self.combinations, GRID_COLUMNS))
        rows = [
            as_bytes(torch.stack([*map(files.read, indices)]), files.made_by)
            for files, indices in zip(self.files.values(), self._picks(shown).values(), strict=True)
            if not (files.made_by and files.made_by.width)  # A vector cannot be shown as an image.
        ]
        return sheet(
            [
                [*(row[x] for row in rows), *map(read, range(x, count, self.combinations)[:GRID_SAMPLES])]
                for x in shown
            ]
        )

    def _picks(self, numbers: Sequence[int]) -> dict[str, list[int]]:
        """For each adapter, the index of each sample's file. The last adapter's index changes fastest."""
        picks, period = {}, self.combinations
        for name, files in self.files.items():
            period //= len(files)
            picks[name] = [number // period % len(files) for number in numbers]
        return picks

    def _features(self, name: str, indices: list[int]) -> Tensor:
        """An image that serves several samples is encoded once."""
        files, distinct = self.files[name], sorted(set(indices))
        values = torch.stack([*map(files.read, distinct)]).to(self.device)
        values = values if files.made_by else self.conditioned.encode(name, values)
        return values[[distinct.index(index) for index in indices]]


def conditioned_maker(run: AdaptedRun, request: ConditionRequest) -> ConditionedMaker:
    setup, given = run.conditioned.setup, [*request.images, *request.encoded]
    for name in given:
        if name not in setup.encoders:
            raise UserError(f"The run has no adapter called {name}. Name {either(setup.encoders)}.")
        if given.count(name) > 1:
            raise UserError(f"{name} has both --condition and --encoded. Give one of them.")
    files = {}
    for name, scale in _scales(run.conditioned).items():
        if name in request.images:
            files[name] = ConditionFiles(request.images[name], setup)
        elif name in request.encoded:
            if setup.holds_encoder(name):
                raise UserError(f"{name} has a tuned encoder, and takes only images. Use --condition.")
            files[name] = ConditionFiles(request.encoded[name], setup, setup.encoders[name])
        elif scale:
            raise UserError(
                f"{name} has no condition. Give --condition {name}=FILE_OR_FOLDER, "
                f"or turn it off with --scale {name}=0."
            )
    if request.withheld_steps and not run.maker.conditioning.has_null:
        raise UserError(
            "The base has no null condition to stand in for the prompt. Leave out --withhold-prompt."
        )
    return ConditionedMaker(
        **vars(run.maker),
        conditioned=run.conditioned,
        files=files,
        withheld_steps=request.withheld_steps,
    )


def _scales(conditioned: ConditionedModel) -> dict[str, float]:
    controls = conditioned.setup.controls
    scales = {name: adapter.lora_scale for name, adapter in controls.enabled.items()}
    return scales | ({CONTROLNET: controls.controlnet.scale} if controls.controlnet else {})
