"""The interface of a diffusion objective, and guidance."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from moediff.diffusion.config import SampleConfig
from moediff.errors import UserError

Model = Callable[[Tensor, Tensor], Tensor]  # (x, t) → all output channels
Condition = dict[str, Tensor]  # The model's inputs other than x and t. The first axis is the batch.
ConditionedModel = Callable[[Tensor, Tensor, Condition], Tensor]
AfterStep = Callable[[Tensor], Tensor]  # The samples at the end of a step → those that the next starts from


def unchanged(x: Tensor) -> Tensor:
    return x


class Objective(Protocol):
    """How data is noised, what the model predicts, and how samples are drawn.

    A `time` is the objective's own measure of noise: σ for flow and EDM, a timestep's index for DDPM.
    A recipe passes it on without interpreting it:

        time = objective.draw_time(random)  # For each sample. The batch stacks them to [B].
        x, t = objective.model_inputs(data, noise, time)
        loss = objective.errors(model(x, t), data, noise, time)["mse"].mean()
    """

    # Whether guidance runs the conditional and unconditional inputs as one batch, as the objective's
    # authors do. The choice changes DiffMoE's samples, because its router pools a batch's tokens.
    guides_in_one_batch: bool

    def draw_time(self, random: np.random.Generator) -> float:
        """Draw the time of one training sample from the objective's training distribution."""

    def time_at(self, level: float) -> float:
        """The time at a fixed noise `level`, which runs from 0 at the data to 1 at pure noise."""

    def flow_level(self, timestep: float) -> float:
        """The σ at which a flow has the same signal-to-noise ratio as at this time input of the model."""

    def model_inputs(self, data: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """The model's input x [B, C, H, W] and its timestep input t [B].

        `data` and the standard normal `noise` are [B, C, H, W], and `time` is [B].
        """

    def errors(self, output: Tensor, data: Tensor, noise: Tensor, time: Tensor) -> dict[str, Tensor]:
        """The terms of the loss by name, each with one fp32 value per sample [B].

        `output` is the model's output for `model_inputs(data, noise, time)`. The term `mse` is always
        present. DDPM adds `vb` if the output has a second half of channels for the variance, and flow adds
        `direction` if that loss has a weight.
        """

    def sample(
        self,
        model: Model,
        noises: Iterator[Tensor],
        settings: SampleConfig,
        after_step: AfterStep = unchanged,
    ) -> Tensor:
        """Generate samples, starting from the first of `noises`. A stochastic solver consumes more."""


def guided(
    model: ConditionedModel,
    condition: Condition,
    null: Condition | None,
    settings: SampleConfig,
    in_one_batch: bool,
    guide: ConditionedModel | None = None,
) -> Model:
    """Classifier-free guidance (Ho and Salimans). Scale 1 is the conditional model, 0 the unconditional.

    With a `guide` it is autoguidance (Karras et al. 2024): that weaker model, under the same condition,
    takes the place of the unconditional one.
    """
    if settings.guidance == 1:
        return lambda x, t: model(x, t, condition)

    def both_outputs(x: Tensor, t: Tensor) -> Sequence[Tensor]:
        if guide:
            return model(x, t, condition), guide(x, t, condition)
        assert null is not None, "the config refuses guidance without a null condition"
        if in_one_batch:
            both = {name: torch.cat([values, null[name]]) for name, values in condition.items()}
            return model(torch.cat([x, x]), torch.cat([t, t]), both).chunk(2)
        return model(x, t, condition), model(x, t, null)

    def predict(x: Tensor, t: Tensor) -> Tensor:
        conditional, weaker = both_outputs(x, t)
        count = settings.guided_channels or x.shape[1]
        mixed = torch.lerp(weaker[:, :count], conditional[:, :count], settings.guidance)
        if patch := settings.rescaled_patch:
            mixed = mixed * _patch_norms(conditional[:, :count], patch) / _patch_norms(mixed, patch)
        return torch.cat([mixed, conditional[:, count:]], dim=1)

    return predict


def _patch_norms(values: Tensor, patch: int) -> Tensor:
    """[B, C, H, W] → [B, 1, H, W]: at each place, the norm of the patch that holds it."""
    if values.shape[2] % patch or values.shape[3] % patch:
        raise UserError(f"sample.rescaled_patch is {patch}, which must divide {tuple(values.shape[2:])}.")
    norms = (
        F.pixel_unshuffle(values, patch).norm(dim=1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)
    )
    return norms.repeat_interleave(patch, 2).repeat_interleave(patch, 3)


def per_sample(values: Tensor) -> Tensor:
    """[B] → [B, 1, 1, 1]"""
    return values[:, None, None, None]
