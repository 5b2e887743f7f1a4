"""DDPM (Ho et al.) with a learned variance (Nichol and Dhariwal), and DDIM (Song et al.).

The time is the index of a timestep, from 0 to T − 1. The model predicts the noise, or the velocity of
Salimans and Ho. A second half of channels, if it has one, says where the variance lies between its bounds.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moediff.diffusion.config import DdpmConfig, SampleConfig
from moediff.diffusion.objective import Model, per_sample

HALF_BIN = 1 / 255  # Of a pixel in [-1, 1]. The published models keep the rule for latents.


class Step(NamedTuple):
    """The coefficients of one timestep, or of one for each sample."""

    signal: Tensor  # √ᾱ
    spread: Tensor  # √(1 − ᾱ)
    data_weight: Tensor  # The posterior's mean is data_weight·data + noised_weight·x.
    noised_weight: Tensor
    log_beta: Tensor
    log_posterior_variance: Tensor

    def denoise(self, x: Tensor, noise: Tensor) -> Tensor:
        return (x - self.spread * noise) / self.signal

    def noise_between(self, x: Tensor, data: Tensor) -> Tensor:
        return (x - self.signal * data) / self.spread

    def posterior_mean(self, data: Tensor, x: Tensor) -> Tensor:
        return self.data_weight * data + self.noised_weight * x

    def log_variance(self, output: Tensor) -> Tensor:
        return torch.lerp(self.log_posterior_variance, self.log_beta, (output + 1) / 2)


def step_table(alpha_bar: Tensor) -> Tensor:
    """A row of `Step`s for the chain through these ᾱ, worked out in float64."""
    before = torch.cat([alpha_bar.new_ones(1), alpha_bar[:-1]])
    beta = 1 - alpha_bar / before
    posterior_variance = beta * (1 - before) / (1 - alpha_bar)
    posterior_variance[0] = posterior_variance[1]  # It is 0, which has no logarithm.
    columns = Step(
        signal=alpha_bar.sqrt(),
        spread=(1 - alpha_bar).sqrt(),
        data_weight=beta * before.sqrt() / (1 - alpha_bar),
        noised_weight=(1 - before) * (1 - beta).sqrt() / (1 - alpha_bar),
        log_beta=beta.log(),
        log_posterior_variance=posterior_variance.log(),
    )
    return torch.stack(columns, dim=1).float()


def kept_timesteps(total: int, steps: int, spacing: str = "even") -> list[int]:
    """Ascending. `leading` starts at the first timestep, `trailing` ends at the last; `even` does both."""
    if spacing == "leading":
        return [index * (total // steps) for index in range(steps)]
    if spacing == "trailing":
        return [round(total * (index + 1) / steps) - 1 for index in range(steps)]
    # Adding up the stride, not multiplying it, rounds as the published samplers do.
    return [
        round(position) for position in accumulate([(total - 1) / (steps - 1)] * (steps - 1), initial=0.0)
    ]


class Ddpm:
    guides_in_one_batch = True

    def __init__(self, config: DdpmConfig) -> None:
        self.config, self.total = config, config.num_train_timesteps
        power = 2 if config.beta_schedule == "scaled_linear" else 1
        ends = config.beta_start ** (1 / power), config.beta_end ** (1 / power)
        self.alpha_bar = (1 - torch.linspace(*ends, self.total, dtype=torch.float64) ** power).cumprod(0)
        self._table = step_table(self.alpha_bar)

    def draw_time(self, random: np.random.Generator) -> float:
        return float(random.integers(self.total))

    def time_at(self, level: float) -> float:
        return float(round(level * (self.total - 1)))

    def model_inputs(self, data: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        step = self.steps_at(time)
        return step.signal * data + step.spread * noise, self.timestep(time)

    def timestep(self, time: Tensor) -> Tensor:
        """What the model is told: the index, or t / T for a t that counts from 1."""
        return time if self.config.time_input == "index" else (time + 1) / self.total

    def errors(self, output: Tensor, data: Tensor, noise: Tensor, time: Tensor) -> dict[str, Tensor]:
        predicted, *variance = output.float().split(data.shape[1], dim=1)
        step, is_velocity = self.steps_at(time), self.config.prediction == "velocity"
        target = step.signal * noise - step.spread * data if is_velocity else noise
        terms = {"mse": (target - predicted).square()}
        if self.config.min_snr is not None:  # Hang et al.
            snr = (step.signal / step.spread).square()
            terms["mse"] = terms["mse"] * snr.clamp(max=self.config.min_snr) / (snr + is_velocity)
        if variance and self.config.variance_loss:
            x, _ = self.model_inputs(data, noise, time)
            # The bound trains the variance alone.
            mean = step.posterior_mean(step.denoise(x, self.noise_in(x, predicted.detach(), step)), x)
            log_variance = step.log_variance(variance[0])
            divergence = _gaussian_kl(
                step.posterior_mean(data, x) - mean, step.log_posterior_variance, log_variance
            )
            nats = torch.where(per_sample(time == 0), _pixel_surprise(data, mean, log_variance), divergence)
            terms["vb"] = nats / math.log(2)
        return {name: values.mean((1, 2, 3)) for name, values in terms.items()}

    def sample(self, model: Model, noises: Iterator[Tensor], settings: SampleConfig) -> Tensor:
        x, timesteps = next(noises), kept_timesteps(self.total, settings.steps, settings.spacing)
        steps = [Step(*row) for row in step_table(self.alpha_bar[timesteps]).to(x.device)]
        for index in reversed(range(len(steps))):
            step, t = steps[index], torch.full((len(x),), float(timesteps[index]), device=x.device)
            predicted, *variance = model(x, self.timestep(t)).split(x.shape[1], dim=1)
            predicted = self.noise_in(x, predicted, step)
            data = step.denoise(x, predicted)
            if settings.clip:
                data = data.clamp(-1, 1)
                predicted = step.noise_between(x, data)
            if index == 0:
                x = data
            elif settings.solver == "ddim":
                if settings.eta:  # At 1, the fresh noise has the posterior's variance.
                    share = settings.eta**2 * step.log_posterior_variance.exp() / steps[index - 1].spread ** 2
                    predicted = (1 - share).clamp(min=0).sqrt() * predicted + share.sqrt() * next(noises)
                x = steps[index - 1].signal * data + steps[index - 1].spread * predicted
            else:
                log_variance = step.log_variance(variance[0]) if variance else step.log_beta
                x = step.posterior_mean(data, x) + (log_variance / 2).exp() * next(noises)
        return x

    def noise_in(self, x: Tensor, predicted: Tensor, step: Step) -> Tensor:
        """The noise that the model sees in `x`, whichever quantity it predicts."""
        return (
            step.signal * predicted + step.spread * x if self.config.prediction == "velocity" else predicted
        )

    def steps_at(self, time: Tensor) -> Step:
        self._table = self._table.to(time.device)
        return Step._make(map(per_sample, self._table[time.long()].unbind(1)))


def _gaussian_kl(mean_gap: Tensor, log_variance: Tensor, model_log_variance: Tensor) -> Tensor:
    log_ratio = log_variance - model_log_variance
    return (-1 - log_ratio + log_ratio.exp() + mean_gap.square() * (-model_log_variance).exp()) / 2


def _pixel_surprise(data: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """Minus the log-probability of the bin that `data` lies in. The outermost bins reach to infinity."""

    def below(edge: float) -> Tensor:
        z = (data - mean + edge) * (-log_variance / 2).exp()
        return (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2

    upper, lower = (
        torch.where(data > 0.999, 1, below(HALF_BIN)),
        torch.where(data < -0.999, 0, below(-HALF_BIN)),
    )
    return -(upper - lower).clamp(min=1e-12).log()
