"""What every objective offers. A `time` is its own measure of noise, one value for each sample."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from moediff.diffusion.config import SampleConfig

Model = Callable[[Tensor, Tensor], Tensor]  # (x, t) → all output channels
Condition = dict[str, Tensor]  # What a model is told beside x and t. The first axis is the batch.
ConditionedModel = Callable[[Tensor, Tensor, Condition], Tensor]


class Objective(Protocol):
    guides_in_one_batch: bool  # As its authors do. For DiffMoE, which pools a batch's tokens, it matters.

    def draw_time(self, random: np.random.Generator) -> float: ...

    def time_at(self, level: float) -> float:
        """The time that lies the fraction `level` of the way from the data to pure noise."""

    def model_inputs(self, data: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """The noised samples, and the timesteps that the model is told."""

    def errors(self, output: Tensor, data: Tensor, noise: Tensor, time: Tensor) -> dict[str, Tensor]:
        """Each term of the loss, for each sample. `mse` is one of them."""

    def sample(self, model: Model, noises: Iterator[Tensor], settings: SampleConfig) -> Tensor:
        """Start from the first of `noises`. A solver that adds noise takes the next ones."""


def guided(
    model: ConditionedModel,
    condition: Condition,
    null: Condition | None,
    settings: SampleConfig,
    in_one_batch: bool,
) -> Model:
    """Guidance 1 is the conditional model and 0 the unconditional one (Ho and Salimans)."""
    if settings.guidance == 1:
        return lambda x, t: model(x, t, condition)
    assert null is not None, "the config refuses guidance without a null condition"

    def predict(x: Tensor, t: Tensor) -> Tensor:
        if in_one_batch:
            both = {name: torch.cat([values, null[name]]) for name, values in condition.items()}
            conditional, unconditional = model(torch.cat([x, x]), torch.cat([t, t]), both).chunk(2)
        else:
            conditional, unconditional = model(x, t, condition), model(x, t, null)
        count = settings.guided_channels or x.shape[1]
        mixed = torch.lerp(unconditional[:, :count], conditional[:, :count], settings.guidance)
        return torch.cat([mixed, conditional[:, count:]], dim=1)

    return predict


def per_sample(values: Tensor) -> Tensor:
    """[B] → [B, 1, 1, 1]"""
    return values[:, None, None, None]
