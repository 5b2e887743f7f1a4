"""The options of the DDPM loss, against the formulas of diffusers' training scripts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_snr

from moediff.diffusion.config import DdpmConfig
from moediff.diffusion.ddpm import Ddpm

TIMES = torch.tensor([0, 20, 130, 500, 999])


def draws():
    random = np.random.default_rng(0)
    shapes = [(5, 4, 6, 6), (5, 4, 6, 6), (5, 8, 6, 6)]
    return [torch.from_numpy(random.standard_normal(shape, dtype=np.float32)) for shape in shapes]


@pytest.mark.parametrize("gamma", [None, 5.0])
@pytest.mark.parametrize("prediction", ["noise", "velocity"])
@pytest.mark.parametrize(
    "betas", [{}, {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}]
)
def test_the_loss_is_that_of_diffusers(betas, prediction, gamma):
    data, noise, output = draws()
    scheduler = DDPMScheduler(**betas)
    scheduler.alphas_cumprod = (1 - scheduler.betas.double()).cumprod(0)  # In fp32, 1 - ᾱ₀ is 2e-4 off.
    data64, noise64 = data.double(), noise.double()
    target = noise64 if prediction == "noise" else scheduler.get_velocity(data64, noise64, TIMES)
    wanted = F.mse_loss(output[:, :4].double(), target, reduction="none").mean((1, 2, 3))
    if gamma:
        snr = compute_snr(scheduler, TIMES)
        assert snr.min() < gamma < snr.max()
        wanted *= snr.clamp(max=gamma) / (snr if prediction == "noise" else snr + 1)

    objective = Ddpm(DdpmConfig(**betas, prediction=prediction, min_snr=gamma, variance_loss=False))
    noised, _ = objective.model_inputs(data, noise, TIMES.float())
    torch.testing.assert_close(noised, scheduler.add_noise(data64, noise64, TIMES).float())
    errors = objective.errors(output, data, noise, TIMES.float())
    torch.testing.assert_close(errors, {"mse": wanted.float()}, rtol=1e-5, atol=0)


def test_the_variance_term_is_the_same_for_both_predictions_and_trains_only_the_variance():
    data, noise, output = draws()
    by_noise, by_velocity = Ddpm(DdpmConfig()), Ddpm(DdpmConfig(prediction="velocity"))
    time = TIMES.float()
    step, (x, _) = by_noise.steps_at(time), by_noise.model_inputs(data, noise, time)
    guess = noise + 0.1 * output[:, :4]
    velocity = DDPMScheduler().get_velocity(step.denoise(x, guess), guess, TIMES)
    outputs = [torch.cat([half, output[:, 4:] / 3], 1).requires_grad_() for half in (guess, velocity)]

    wanted = by_noise.errors(outputs[0], data, noise, time)["vb"]
    found = by_velocity.errors(outputs[1], data, noise, time)["vb"]
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=0)
    (gradient,) = torch.autograd.grad(found.sum(), outputs[1])
    assert not gradient[:, :4].any()
    assert gradient[:, 4:].any()
