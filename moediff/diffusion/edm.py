"""EDM (Karras et al. 2022): its preconditioning, its loss, and the sampler of its algorithm 2.

The time is σ, the deviation of the noise that is added to the data.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from moediff.diffusion.config import EdmConfig, SampleConfig
from moediff.diffusion.objective import Model, per_sample

# With `sample.eta`, steps that start in this range first add noise: a little more than they then take away.
CHURN_RANGE = (0.01, 1.0)
CHURN_EXCESS = 1.007


class Edm:
    guides_in_one_batch = False

    def __init__(self, config: EdmConfig) -> None:
        self.config = config

    def draw_time(self, random: np.random.Generator) -> float:
        return math.exp(self.config.log_sigma_mean + self.config.log_sigma_std * random.standard_normal())

    def time_at(self, level: float) -> float:
        """The σ with the signal-to-noise ratio that a flow has at `level`."""
        sigma = level / (1 - level) if level < 1 else math.inf
        return min(max(sigma, self.config.sigma_min), self.config.sigma_max)

    def model_inputs(self, data: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        return self._inputs(data + per_sample(time) * noise, time)

    def errors(self, output: Tensor, data: Tensor, noise: Tensor, time: Tensor) -> dict[str, Tensor]:
        """λ·(D − data)², in terms of the network's output, where nothing cancels at small σ (equation 8)."""
        sigma_data = self.config.sigma_data
        target = (per_sample(time) * data - sigma_data**2 * noise) / (sigma_data * self._deviation(time))
        return {"mse": (output[:, : data.shape[1]].float() - target).square().mean((1, 2, 3))}

    def denoise(self, model: Model, x: Tensor, sigma: Tensor) -> Tensor:
        """D, the estimate of the data."""
        output = model(*self._inputs(x, sigma))[:, : x.shape[1]].float()
        share = self.config.sigma_data / self._deviation(sigma)
        return share.square() * x + share * per_sample(sigma) * output

    def sigmas(self, steps: int) -> list[float]:
        """`steps` levels from the highest to the lowest, and then 0 (equation 5)."""
        config = self.config
        roots = np.linspace(config.sigma_max ** (1 / config.rho), config.sigma_min ** (1 / config.rho), steps)
        return [*(roots**config.rho).tolist(), 0.0]

    def sample(self, model: Model, noises: Iterator[Tensor], settings: SampleConfig) -> Tensor:
        def slope_at(x: Tensor, sigma: float) -> Tensor:
            data = self.denoise(model, x.float(), torch.full((len(x),), sigma, device=x.device))
            return (x - (data.clamp(-1, 1) if settings.clip else data)) / sigma

        sigmas = self.sigmas(settings.steps)
        x = sigmas[0] * next(noises).double()
        for sigma, next_sigma in pairwise(sigmas):
            if settings.eta and CHURN_RANGE[0] <= sigma <= CHURN_RANGE[1]:
                raised = sigma * (1 + settings.eta * (math.sqrt(2) - 1))
                x, sigma = x + math.sqrt(raised**2 - sigma**2) * CHURN_EXCESS * next(noises), raised
            slope = slope_at(x, sigma)
            if next_sigma and settings.solver != "euler":
                slope = (slope + slope_at(x + (next_sigma - sigma) * slope, next_sigma)) / 2
            x = x + (next_sigma - sigma) * slope
        return x.float()

    def _inputs(self, x: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        return x / self._deviation(sigma), self.config.time_scale * sigma.log() / 4

    def _deviation(self, sigma: Tensor) -> Tensor:
        """Of noised data."""
        return per_sample((sigma.square() + self.config.sigma_data**2).sqrt())
