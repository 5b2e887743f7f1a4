"""Sampling with any objective.

Each sample's noise and label depend on the seed and on its number, never on the batch size or rank count.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moediff.diffusion.config import ObjectiveConfig, SampleConfig
from moediff.diffusion.consistency import make_consistency, sample_consistency
from moediff.diffusion.ddpm import Ddpm
from moediff.diffusion.edm import Edm
from moediff.diffusion.flow import Flow
from moediff.diffusion.objective import Condition, ConditionedModel, Objective, guided
from moediff.seeding import random_stream

logger = logging.getLogger(__name__)

LEVEL_ROUNDING = 1e-6  # The model's time input is in fp32, which moves a level by less than this.
OBJECTIVES: dict[str, Callable[[Any], Objective]] = {
    "flow": Flow,
    "diffmoe_flow": Flow,
    "ddpm": Ddpm,
    "edm": Edm,
}


class Steering(NamedTuple):
    """Lets a caller watch and change the samples, and the guidance scale, between the steps of any solver."""

    # (the step's index, the model's time input at its start, the samples at its end) → the samples
    after_step: Callable[[int, Tensor, Tensor], Tensor]
    guidance: Callable[[], float]


def make_objective(config: ObjectiveConfig) -> Objective:
    return OBJECTIVES[config.kind](config)


def numbered_labels(seed: int, numbers: Sequence[int], num_classes: int, settings: SampleConfig) -> list[int]:
    if settings.labels == "cycle":
        return [number % num_classes for number in numbers]
    return [int(random_stream(seed, "label", number).integers(num_classes)) for number in numbers]


def numbered_noises(
    seed: int, numbers: Sequence[int], shape: Sequence[int], device: torch.device
) -> Iterator[Tensor]:
    streams = [random_stream(seed, "sample", number) for number in numbers]
    while True:
        draws = [stream.standard_normal(shape, dtype=np.float32) for stream in streams]
        yield torch.from_numpy(np.stack(draws)).to(device)


@torch.no_grad()
def sample(
    model: ConditionedModel,
    noises: Iterator[Tensor],
    condition: Condition,
    null: Condition | None,
    config: ObjectiveConfig,
    settings: SampleConfig,
    steering: Steering | None = None,
    guide: ConditionedModel | None = None,
) -> Tensor:
    objective, indices, times = make_objective(config), count(), list[Tensor]()
    # Reading the time makes the host wait for a GPU, so an interval that can change nothing is skipped.
    interval = settings.guidance_interval if steering or settings.guidance != 1 else None
    has_met_interval = False

    def predict(x: Tensor, t: Tensor) -> Tensor:
        nonlocal has_met_interval
        times.append(t[0])
        # Only the time decides this, so all ranks of a sharded model make the same calls.
        if interval and not _is_within(interval, objective.flow_level(float(t[0]))):
            return model(x, t, condition)
        has_met_interval = True
        now = settings.model_copy(update={"guidance": steering.guidance()}) if steering else settings
        return guided(model, condition, null, now, objective.guides_in_one_batch, guide)(x, t)

    def after_step(x: Tensor) -> Tensor:
        start = times[0]  # Heun's solver also calls the model at the end of its step.
        times.clear()
        return steering.after_step(next(indices), start, x) if steering else x

    if settings.solver == "lcm":
        consistency = make_consistency(config, settings.grid_steps)
        samples = sample_consistency(consistency, predict, noises, settings.steps, after_step)
    else:
        samples = objective.sample(predict, noises, settings, after_step)
    if not has_met_interval and settings.guidance != 1:
        _warn_once_of_missed_interval(interval, settings.steps)
    return samples


def _is_within(interval: tuple[float, float], level: float) -> bool:
    """The guidance interval of Kynkäänniemi et al. (2024). Both ends belong to it."""
    return interval[0] - LEVEL_ROUNDING <= level <= interval[1] + LEVEL_ROUNDING


@cache
def _warn_once_of_missed_interval(interval: tuple[float, float], steps: int) -> None:
    logger.warning(
        "None of the %d steps lies in the guidance interval from %g to %g, so the samples are not guided. "
        "Widen it, or take more steps.",
        *(steps, *interval),
    )
