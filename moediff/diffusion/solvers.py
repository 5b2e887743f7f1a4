"""Step rules for sampling. Each takes one step towards the data, and knows no network and no objective.

`euler` and `heun` integrate an ODE in a continuous noise level σ, for flow and for EDM.
`euler_maruyama` integrates a flow's SDE.
`ancestral` and `ddim` step along a discrete chain, from whatever estimate of the data they are given.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from moediff.diffusion.ddpm_schedule import Step

Slope = Callable[[Tensor, float], Tensor]  # (x, σ) → dx/dσ
OdeSolver = Callable[[Slope, Tensor, float, float], Tensor]  # (slope, x, σ, next σ) → x at the next σ


def euler(slope: Slope, x: Tensor, sigma: float, next_sigma: float) -> Tensor:
    """Euler's first-order step, with one evaluation of the model."""
    return x + (next_sigma - sigma) * slope(x, sigma)


def heun(slope: Slope, x: Tensor, sigma: float, next_sigma: float) -> Tensor:
    """Heun's second-order step, which averages the slopes at both ends of an Euler step."""
    at_start = slope(x, sigma)
    at_end = slope(x + (next_sigma - sigma) * at_start, next_sigma)
    return x + (next_sigma - sigma) * ((at_start + at_end) / 2)


ODE_SOLVERS: dict[str, OdeSolver] = {"euler": euler, "heun": heun}


def euler_maruyama(
    velocity: Slope, x: Tensor, sigma: float, next_sigma: float, noises: Iterator[Tensor]
) -> Tensor:
    """A step of the SDE that has a flow's marginals, with the diffusion 2σ (Ma et al. 2024, SiT).

    The drift is v − σ·score, and the score is −(x + (1 − σ)·v) / σ. The step to σ = 0 adds no noise.
    """
    mean = x + (next_sigma - sigma) * (x + (2 - sigma) * velocity(x, sigma))
    return mean + math.sqrt(2 * sigma * (sigma - next_sigma)) * next(noises) if next_sigma else mean


class Estimate(NamedTuple):
    """What a denoiser makes of a noised sample at one timestep of a chain."""

    data: Tensor
    noise: Tensor
    log_variance: Tensor  # The log-variance of the reverse step, which may be learned.


def ancestral(estimate: Estimate, x: Tensor, step: Step, noises: Iterator[Tensor]) -> Tensor:
    """A draw from the reverse process (Ho et al., algorithm 2)."""
    return step.posterior_mean(estimate.data, x) + (estimate.log_variance / 2).exp() * next(noises)


def ddim(estimate: Estimate, step: Step, next_step: Step, eta: float, noises: Iterator[Tensor]) -> Tensor:
    """DDIM (Song et al., eq. 12). It is deterministic at `eta` 0, and has the posterior variance at 1."""
    noise = estimate.noise
    if eta:
        fresh_share = eta**2 * step.log_posterior_variance.exp() / next_step.noise_std**2
        noise = (1 - fresh_share).clamp(min=0).sqrt() * noise + fresh_share.sqrt() * next(noises)
    return next_step.signal * estimate.data + next_step.noise_std * noise
