"""The coefficients of DDPM's discrete chain (Ho et al.), and the timesteps that a shorter chain keeps."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


class Step(NamedTuple):
    """The coefficients of one timestep, or of one for each sample."""

    signal: Tensor  # √ᾱ
    noise_std: Tensor  # √(1 − ᾱ)
    data_weight: Tensor  # The posterior's mean is data_weight·data + noised_weight·x.
    noised_weight: Tensor
    log_beta: Tensor
    log_posterior_variance: Tensor

    def denoise(self, x: Tensor, noise: Tensor) -> Tensor:
        return (x - self.noise_std * noise) / self.signal

    def noise_between(self, x: Tensor, data: Tensor) -> Tensor:
        return (x - self.signal * data) / self.noise_std

    def posterior_mean(self, data: Tensor, x: Tensor) -> Tensor:
        return self.data_weight * data + self.noised_weight * x

    def log_variance(self, output: Tensor) -> Tensor:
        return torch.lerp(self.log_posterior_variance, self.log_beta, (output + 1) / 2)


def step_table(alpha_bar: Tensor) -> Tensor:
    """One row of `Step` coefficients for each ᾱ of a chain. They are computed in float64."""
    before = torch.cat([alpha_bar.new_ones(1), alpha_bar[:-1]])
    beta = 1 - alpha_bar / before
    posterior_variance = beta * (1 - before) / (1 - alpha_bar)
    posterior_variance[0] = posterior_variance[1]  # The true value is 0, which has no logarithm.
    columns = Step(
        signal=alpha_bar.sqrt(),
        noise_std=(1 - alpha_bar).sqrt(),
        data_weight=beta * before.sqrt() / (1 - alpha_bar),
        noised_weight=(1 - before) * (1 - beta).sqrt() / (1 - alpha_bar),
        log_beta=beta.log(),
        log_posterior_variance=posterior_variance.log(),
    )
    return torch.stack(columns, dim=1).float()


def kept_timesteps(total: int, steps: int, spacing: str = "even") -> list[int]:
    """The timesteps that sampling visits, in ascending order.

    `leading` includes the first timestep, `trailing` the last, and `even` both.
    """
    if spacing == "leading":
        return [index * (total // steps) for index in range(steps)]
    if spacing == "trailing":
        return [round(total * (index + 1) / steps) - 1 for index in range(steps)]
    # The published samplers add up the stride. Multiplying it would round differently.
    return [
        round(position) for position in accumulate([(total - 1) / (steps - 1)] * (steps - 1), initial=0.0)
    ]
