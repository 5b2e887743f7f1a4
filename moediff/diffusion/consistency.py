"""Consistency functions (Song et al.) on a teacher's grid of times, as in LCM (Luo et al.).

A student keeps its teacher's objective. Only the reading of its output and the sampler change.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Protocol

import torch
from torch import Tensor

from moediff.diffusion.config import BaseFlowConfig, DdpmConfig, ObjectiveConfig
from moediff.diffusion.ddpm import Ddpm
from moediff.diffusion.flow import Flow, sampling_levels
from moediff.diffusion.objective import AfterStep, Model, Objective, per_sample, unchanged
from moediff.errors import UserError

TIMESTEP_SCALING = 10
SIGMA_DATA = 0.5  # diffusers' LCMScheduler fixes this value.


class Consistency(Protocol):
    """In every method, `output` is the model's output at `x` and `time`. All arithmetic is in fp32."""

    objective: Objective
    grid: Tensor  # The N + 1 times that bound the N intervals, in ascending order.

    def interval(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The noisier and the cleaner end of each interval. Interval 0 ends at the data."""
        self.grid = self.grid.to(index.device)
        return self.grid[index + 1], self.grid[index]

    def timestep(self, time: Tensor) -> Tensor:
        """The model's time input at `time`."""

    def origin(self, output: Tensor, x: Tensor, time: Tensor) -> Tensor:
        """The consistency function f, which is x at time 0."""

    def solver_step(self, output: Tensor, x: Tensor, time: Tensor, end: Tensor) -> Tensor:
        """One deterministic solver step from `time` to the less noisy `end`."""


class DdpmConsistency(Consistency):
    def __init__(self, config: DdpmConfig, grid_steps: int) -> None:
        self.ddpm = self.objective = Ddpm(config)
        stride = config.num_train_timesteps // grid_steps
        self.grid = (stride * torch.arange(grid_steps + 1) - 1).clamp(min=0).float()

    def timestep(self, time: Tensor) -> Tensor:
        return self.ddpm.timestep(time)

    def origin(self, output: Tensor, x: Tensor, time: Tensor) -> Tensor:
        skip, out = boundary_scalings(per_sample(time))
        return skip * x + out * self._data_and_noise(output, x, time)[0]

    def solver_step(self, output: Tensor, x: Tensor, time: Tensor, end: Tensor) -> Tensor:
        return self.ddpm.model_inputs(*self._data_and_noise(output, x, time), end)[0]  # DDIM

    def _data_and_noise(self, output: Tensor, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        step = self.ddpm.steps_at(time)
        noise = self.ddpm.noise_in(x, output[:, : x.shape[1]].float(), step)
        return step.denoise(x, noise), noise


class FlowConsistency(Consistency):
    def __init__(self, flow: Flow, grid_steps: int) -> None:
        self.flow = self.objective = flow
        self.grid = torch.tensor(sampling_levels(grid_steps, flow.config.shift)[::-1])

    def timestep(self, time: Tensor) -> Tensor:
        return self.flow.timestep(time)

    def origin(self, output: Tensor, x: Tensor, time: Tensor) -> Tensor:
        return self.solver_step(output, x, time, torch.zeros_like(time))

    def solver_step(self, output: Tensor, x: Tensor, time: Tensor, end: Tensor) -> Tensor:
        return x + per_sample(end - time) * self.flow.sign * output[:, : x.shape[1]].float()  # Euler


def make_consistency(config: ObjectiveConfig, grid_steps: int) -> Consistency:
    if isinstance(config, DdpmConfig):
        return DdpmConsistency(config, grid_steps)
    if isinstance(config, BaseFlowConfig):
        return FlowConsistency(Flow(config), grid_steps)
    raise UserError(f"Consistency models need a ddpm or flow objective, not {config.kind}.")


def boundary_scalings(timestep: Tensor) -> tuple[Tensor, Tensor]:
    """The paper's c_skip and c_out, which make the consistency function the identity at timestep 0."""
    scaled = TIMESTEP_SCALING * timestep
    total = scaled.square() + SIGMA_DATA**2
    return SIGMA_DATA**2 / total, scaled / total.sqrt()


def sample_consistency(
    consistency: Consistency,
    model: Model,
    noises: Iterator[Tensor],
    steps: int,
    after_step: AfterStep = unchanged,
) -> Tensor:
    """Denoise and add fresh noise in turn, at the times that diffusers' LCMScheduler picks."""
    x, intervals = next(noises), len(consistency.grid) - 1
    times = [
        consistency.grid[intervals - index * intervals // steps].to(x.device).expand(len(x))
        for index in range(steps)
    ]
    for time, next_time in zip_longest(times, times[1:]):
        x = consistency.origin(model(x, consistency.timestep(time)), x, time)
        if next_time is not None:
            x, _ = consistency.objective.model_inputs(x, next(noises), next_time)
        x = after_step(x)
    return x
