"""DDPM (Ho et al.) with a learned variance (Nichol and Dhariwal).

The time is the index of a timestep, from 0 to T − 1. The model predicts the noise, or the velocity of
Salimans and Ho. A second half of channels, if it has one, says where the variance lies between its bounds.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from moediff.diffusion.config import DdpmConfig, SampleConfig
from moediff.diffusion.ddpm_schedule import Step, kept_timesteps, step_table
from moediff.diffusion.objective import AfterStep, Model, Objective, per_sample, unchanged
from moediff.diffusion.solvers import Estimate, ancestral, ddim

# Half the gap between two pixel values in [-1, 1]. The published models use it for latents too.
HALF_BIN = 1 / 255


class Ddpm(Objective):
    guides_in_one_batch = True

    def __init__(self, config: DdpmConfig) -> None:
        self.config, self.total = config, config.num_train_timesteps
        self.alpha_bar = (1 - _betas(config)).cumprod(0)
        self._table = step_table(self.alpha_bar)

    def draw_time(self, random: np.random.Generator) -> float:
        return float(random.integers(self.total))

    def time_at(self, level: float) -> float:
        return float(round(level * (self.total - 1)))

    def flow_level(self, timestep: float) -> float:
        index = round(timestep if self.config.time_input == "index" else timestep * self.total - 1)
        signal, noise_std = math.sqrt(self.alpha_bar[index]), math.sqrt(1 - self.alpha_bar[index])
        return noise_std / (signal + noise_std)

    def model_inputs(self, data: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        step = self.steps_at(time)
        return step.signal * data + step.noise_std * noise, self.timestep(time)

    def timestep(self, time: Tensor) -> Tensor:
        """The model's time input: the index, or t / T for a t that counts from 1."""
        return time if self.config.time_input == "index" else (time + 1) / self.total

    def errors(self, output: Tensor, data: Tensor, noise: Tensor, time: Tensor) -> dict[str, Tensor]:
        predicted, *variance = output.float().split(data.shape[1], dim=1)
        step, is_velocity = self.steps_at(time), self.config.prediction == "velocity"
        target = step.signal * noise - step.noise_std * data if is_velocity else noise
        terms = {"mse": (target - predicted).square()}
        if self.config.min_snr is not None:  # Min-SNR weighting (Hang et al.).
            snr = (step.signal / step.noise_std).square()
            terms["mse"] = terms["mse"] * snr.clamp(max=self.config.min_snr) / (snr + is_velocity)
        if variance and self.config.variance_loss:
            x, _ = self.model_inputs(data, noise, time)
            # The prediction is detached, so that the variational bound trains only the variance.
            mean = step.posterior_mean(step.denoise(x, self.noise_in(x, predicted.detach(), step)), x)
            log_variance = step.log_variance(variance[0])
            divergence = _gaussian_kl(
                step.posterior_mean(data, x) - mean, step.log_posterior_variance, log_variance
            )
            nats = torch.where(per_sample(time == 0), _discretized_nll(data, mean, log_variance), divergence)
            terms["vb"] = nats / math.log(2)
        return {name: values.mean((1, 2, 3)) for name, values in terms.items()}

    def sample(
        self,
        model: Model,
        noises: Iterator[Tensor],
        settings: SampleConfig,
        after_step: AfterStep = unchanged,
    ) -> Tensor:
        x, timesteps = next(noises), kept_timesteps(self.total, settings.steps, settings.spacing)
        steps = [Step(*row) for row in step_table(self.alpha_bar[timesteps]).to(x.device)]
        for index in reversed(range(len(steps))):
            step = steps[index]
            estimate = self._estimate(model, x, timesteps[index], step, settings.clip)
            if index == 0:
                x = estimate.data
            elif settings.solver == "ddim":
                x = ddim(estimate, step, steps[index - 1], settings.eta, noises)
            else:
                x = ancestral(estimate, x, step, noises)
            x = after_step(x)
        return x

    def noise_in(self, x: Tensor, predicted: Tensor, step: Step) -> Tensor:
        """The model's estimate of the noise in `x`, whether it predicts the noise or the velocity."""
        return (
            step.signal * predicted + step.noise_std * x
            if self.config.prediction == "velocity"
            else predicted
        )

    def steps_at(self, time: Tensor) -> Step:
        self._table = self._table.to(time.device)
        return Step._make(map(per_sample, self._table[time.long()].unbind(1)))

    def _estimate(self, model: Model, x: Tensor, time: int, step: Step, clip: bool) -> Estimate:
        times = torch.full((len(x),), float(time), device=x.device)
        predicted, *variance = model(x, self.timestep(times)).split(x.shape[1], dim=1)
        noise = self.noise_in(x, predicted, step)
        data = step.denoise(x, noise)
        if clip:
            data = data.clamp(-1, 1)
            noise = step.noise_between(x, data)
        return Estimate(data, noise, step.log_variance(variance[0]) if variance else step.log_beta)


def _betas(config: DdpmConfig) -> Tensor:
    total = config.num_train_timesteps
    if config.beta_schedule == "squaredcos_cap_v2":  # Nichol and Dhariwal, equation 17.
        time = torch.linspace(0, 1, total + 1, dtype=torch.float64)
        alpha_bar = ((time + 0.008) / 1.008 * math.pi / 2).cos() ** 2
        return (1 - alpha_bar[1:] / alpha_bar[:-1]).clamp(max=0.999)
    power = 2 if config.beta_schedule == "scaled_linear" else 1
    ends = config.beta_start ** (1 / power), config.beta_end ** (1 / power)
    return torch.linspace(*ends, total, dtype=torch.float64) ** power


def _gaussian_kl(mean_gap: Tensor, log_variance: Tensor, model_log_variance: Tensor) -> Tensor:
    log_ratio = log_variance - model_log_variance
    return (-1 - log_ratio + log_ratio.exp() + mean_gap.square() * (-model_log_variance).exp()) / 2


def _discretized_nll(data: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """The negative log-likelihood of the bin that `data` lies in. The outermost bins reach to infinity."""

    def below(edge: float) -> Tensor:
        z = (data - mean + edge) * (-log_variance / 2).exp()
        return (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2

    upper, lower = (
        torch.where(data > 0.999, 1, below(HALF_BIN)),
        torch.where(data < -0.999, 0, below(-HALF_BIN)),
    )
    return -(upper - lower).clamp(min=1e-12).log()
