"""Rectified flow (Liu et al.), with the timestep samplers and shift of Esser et al.

The time is the noise level σ: 0 at the data and 1 at pure noise.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from moediff.diffusion.config import DiffMoEFlowConfig, FlowConfig, SampleConfig
from moediff.diffusion.objective import AfterStep, Model, Objective, per_sample, unchanged
from moediff.diffusion.solvers import ODE_SOLVERS, OdeSolver, euler_maruyama

# The output layer starts at zero, where the gradient of a cosine is 1 over this floor on a pixel's norm.
# torch's default of 1e-8 would overflow fp16.
MIN_NORM = 1e-3
LAST_SDE_LEVEL = 0.04  # SiT's sampler goes from here to the data in one step without noise.


class Flow(Objective):
    """The model is conditioned on a multiple of σ, and predicts noise − data.

    In DiffMoE's convention time runs the other way: the model receives 1 − σ and predicts data − noise.
    """

    guides_in_one_batch = False

    def __init__(self, config: FlowConfig | DiffMoEFlowConfig) -> None:
        self.config = config
        self.sign = 1 if isinstance(config, FlowConfig) else -1

    def draw_time(self, random: np.random.Generator) -> float:
        is_normal = self.config.timestep_sampler == "logit_normal"
        return self.noise_level(random.standard_normal() if is_normal else random.random())

    def noise_level(self, variate: float) -> float:
        """σ for a `variate` that is standard normal for `logit_normal`, and otherwise uniform on [0, 1)."""
        config = self.config
        match config.timestep_sampler:
            case "logit_normal":
                level = (
                    1 + math.tanh(config.sigmoid_scale * (config.logit_mean + config.logit_std * variate) / 2)
                ) / 2
            case "mode":
                level = 1 - variate - config.mode_scale * (math.cos(math.pi * variate / 2) ** 2 - 1 + variate)
            case "uniform":
                level = variate
        return shift_level(level, config.shift)

    def time_at(self, level: float) -> float:
        return level

    def flow_level(self, timestep: float) -> float:
        config = self.config
        return timestep / config.num_train_timesteps if isinstance(config, FlowConfig) else 1 - timestep

    def model_inputs(self, data: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        return torch.lerp(data, noise, per_sample(time)), self.timestep(time)

    def errors(self, output: Tensor, data: Tensor, noise: Tensor, time: Tensor) -> dict[str, Tensor]:
        """Channels beyond the data's own are a variance output, which flow does not train."""
        predicted, target = output[:, : data.shape[1]].float(), self.sign * (noise - data)
        errors = {"mse": (predicted - target).square().mean((1, 2, 3))}
        if weight := self.config.direction_loss:
            errors["direction"] = weight * direction_error(predicted, target, self.config.direction_over)
        return errors

    def sample(
        self,
        model: Model,
        noises: Iterator[Tensor],
        settings: SampleConfig,
        after_step: AfterStep = unchanged,
    ) -> Tensor:
        def velocity(x: Tensor, sigma: float) -> Tensor:
            time = torch.full((len(x),), sigma, dtype=torch.float32, device=x.device)
            return self.sign * model(x.float(), self.timestep(time))[:, : x.shape[1]]

        x, shift = next(noises), settings.shift or self.config.shift
        solver: OdeSolver
        if settings.solver == "sde":
            solver, x = partial(euler_maruyama, noises=noises), x.double()
            levels = [*np.linspace(1, LAST_SDE_LEVEL, settings.steps).tolist(), 0]
        else:
            solver = ODE_SOLVERS[settings.solver or self.config.solvers[0]]
            levels = unshifted_levels(settings, shift, getattr(self.config, "num_train_timesteps", 1))
        for sigma, next_sigma in pairwise(shift_level(level, shift) for level in levels):
            x = after_step(solver(velocity, x, sigma, next_sigma))
        return x.float()

    def timestep(self, sigma: Tensor) -> Tensor:
        return self.config.num_train_timesteps * sigma if isinstance(self.config, FlowConfig) else 1 - sigma


def direction_error(predicted: Tensor, target: Tensor, over: str) -> Tensor:
    """1 − the cosine between two velocities, for each sample (Yao et al. 2025, LightningDiT)."""

    def dot(first: Tensor, second: Tensor) -> Tensor:
        by_pixel = (first * second).sum(1)
        # With a mean, the floor bounds the gradient as it does for one pixel, whatever the image's size.
        return by_pixel if over == "channels" else by_pixel.mean((1, 2), keepdim=True)

    def norm(velocity: Tensor) -> Tensor:
        return dot(velocity, velocity).clamp(min=MIN_NORM**2).sqrt()

    return 1 - (dot(predicted, target) / (norm(predicted) * norm(target))).mean((1, 2))


def shift_level(sigma: float, shift: float) -> float:
    """A shift above 1 moves noise levels towards 1."""
    return shift * sigma / (1 + (shift - 1) * sigma)


def sampling_levels(steps: int, shift: float) -> list[float]:
    """`steps + 1` noise levels from 1 to 0."""
    return [shift_level(1 - step / steps, shift) for step in range(steps + 1)]


def unshifted_levels(settings: SampleConfig, shift: float, num_train_timesteps: int) -> list[float]:
    """The levels of `settings.spacing`, before `shift` is applied to them."""
    if settings.spacing == "linspace":
        # diffusers goes down to its last training level. That has been shifted already, and is shifted again.
        return [*np.linspace(1, shift_level(1 / num_train_timesteps, shift), settings.steps).tolist(), 0]
    return sampling_levels(settings.steps, 1)
