"""EDM (Karras et al. 2022): its preconditioning, its loss, and the sampler of its algorithm 2.

The time is σ, the standard deviation of the noise that is added to the data.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from moediff.diffusion.config import EdmConfig, SampleConfig
from moediff.diffusion.objective import AfterStep, Model, Objective, per_sample, unchanged
from moediff.diffusion.solvers import ODE_SOLVERS, euler

# With `sample.eta`, a step that starts in this range of σ first adds noise (the paper's S_tmin and S_tmax).
# It adds slightly more than it then removes (S_noise).
CHURN_RANGE = (0.01, 1.0)
CHURN_EXCESS = 1.007


class Edm(Objective):
    guides_in_one_batch = False

    def __init__(self, config: EdmConfig) -> None:
        self.config = config

    def draw_time(self, random: np.random.Generator) -> float:
        return math.exp(self.config.log_sigma_mean + self.config.log_sigma_std * random.standard_normal())

    def time_at(self, level: float) -> float:
        """The σ with the signal-to-noise ratio that a flow has at `level`."""
        sigma = level / (1 - level) if level < 1 else math.inf
        return min(max(sigma, self.config.sigma_min), self.config.sigma_max)

    def flow_level(self, timestep: float) -> float:
        sigma = math.exp(4 * timestep / self.config.time_scale)
        return sigma / (1 + sigma)

    def model_inputs(self, data: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        return self._inputs(data + per_sample(time) * noise, time)

    def errors(self, output: Tensor, data: Tensor, noise: Tensor, time: Tensor) -> dict[str, Tensor]:
        """λ·(D − data)², written in the network's output to avoid cancellation at small σ (equation 8)."""
        sigma_data = self.config.sigma_data
        target = (per_sample(time) * data - sigma_data**2 * noise) / (sigma_data * self._noised_std(time))
        return {"mse": (output[:, : data.shape[1]].float() - target).square().mean((1, 2, 3))}

    def denoise(self, model: Model, x: Tensor, sigma: Tensor) -> Tensor:
        """The paper's denoiser D, which estimates the data."""
        output = model(*self._inputs(x, sigma))[:, : x.shape[1]].float()
        share = self.config.sigma_data / self._noised_std(sigma)
        return share.square() * x + share * per_sample(sigma) * output

    def sigmas(self, steps: int) -> list[float]:
        """`steps` levels from the highest to the lowest, and then 0 (equation 5)."""
        config = self.config
        roots = np.linspace(config.sigma_max ** (1 / config.rho), config.sigma_min ** (1 / config.rho), steps)
        return [*(roots**config.rho).tolist(), 0.0]

    def sample(
        self,
        model: Model,
        noises: Iterator[Tensor],
        settings: SampleConfig,
        after_step: AfterStep = unchanged,
    ) -> Tensor:
        def slope_at(x: Tensor, sigma: float) -> Tensor:
            data = self.denoise(model, x.float(), torch.full((len(x),), sigma, device=x.device))
            return (x - (data.clamp(-1, 1) if settings.clip else data)) / sigma

        solver = ODE_SOLVERS[settings.solver or self.config.solvers[0]]
        sigmas = self.sigmas(settings.steps)
        x = sigmas[0] * next(noises).double()
        for sigma, next_sigma in pairwise(sigmas):
            if settings.eta and CHURN_RANGE[0] <= sigma <= CHURN_RANGE[1]:
                raised = sigma * (1 + settings.eta * (math.sqrt(2) - 1))
                x, sigma = x + math.sqrt(raised**2 - sigma**2) * CHURN_EXCESS * next(noises), raised
            # The slope is undefined at σ = 0, so the last step must not evaluate it there.
            x = after_step((solver if next_sigma else euler)(slope_at, x, sigma, next_sigma))
        return x.float()

    def _inputs(self, x: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return x / self._noised_std(sigma), self.config.time_scale * sigma.log() / 4

    def _noised_std(self, sigma: Tensor) -> Tensor:
        """The standard deviation of data that was noised to `sigma`."""
        return per_sample((sigma.square() + self.config.sigma_data**2).sqrt())
