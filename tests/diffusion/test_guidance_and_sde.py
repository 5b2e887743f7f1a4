"""The guidance interval, autoguidance and the SDE sampler, against their formulas."""

import logging
import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler

from moediff.diffusion.config import DdpmConfig, DiffMoEFlowConfig, EdmConfig, FlowConfig, SampleConfig
from moediff.diffusion.sampling import make_objective, numbered_noises, sample
from moediff.errors import UserError
from moediff.inference.generation import with_overrides

SHAPE, CPU = (2, 3, 3), torch.device("cpu")
LABEL, NULL = {"label": torch.tensor([1.0, 2.0])}, {"label": torch.tensor([-1.0, -1.0])}


def velocity(x, sigma, label, weight=0.5):
    return np.sin(weight * x + sigma) * np.asarray(label).reshape(-1, 1, 1, 1)


def as_model(weight=0.5):
    def model(x, t, condition):
        assert x.dtype == torch.float32
        return torch.from_numpy(velocity(x.numpy(), float(t[0]) / 1000, condition["label"], weight))

    return model


def noises(numbers=(0, 1)):
    return numbered_noises(0, numbers, SHAPE, CPU)


def sampled(guide=None, **settings):
    return sample(as_model(), noises(), LABEL, NULL, FlowConfig(), SampleConfig(**settings), guide=guide)


def shifted(level, shift):
    return shift * level / (1 + (shift - 1) * level)


@pytest.mark.parametrize("is_autoguided", [False, True])
def test_the_interval_is_tested_at_the_shifted_level_of_each_call(is_autoguided):
    def guided(x, sigma):
        main = velocity(x, sigma, [1, 2])
        weak = velocity(x, sigma, [1, 2], weight=2) if is_autoguided else velocity(x, sigma, [-1, -1])
        return weak + 3 * (main - weak) if 0.45 <= sigma <= 0.8 else main

    x, sigmas = next(noises()).numpy(), [1, 0.9, 0.75, 0.5, 0]  # Even steps, shifted by 3.
    for sigma, after in pairwise(sigmas):
        first = guided(x, sigma)
        x = x + (after - sigma) * (first + guided(x + (after - sigma) * first, after)) / 2

    guide = as_model(weight=2) if is_autoguided else None
    found = sampled(guide, solver="heun", steps=4, shift=3, guidance=3, guidance_interval=(0.45, 0.8))
    np.testing.assert_allclose(found, x, atol=1e-5)


@pytest.mark.parametrize("objective", [FlowConfig(), DiffMoEFlowConfig()])
def test_both_ends_belong_to_the_interval_and_outside_it_one_pass_runs(objective):
    passes = []

    def model(x, t, condition):
        passes.append("null" if condition is NULL else "label")
        return x

    settings = SampleConfig(steps=10, guidance=2, guidance_interval=(0.3, 0.7))
    sample(model, noises(), LABEL, NULL, objective, settings)
    assert passes == ["label"] * 3 + ["label", "null"] * 5 + ["label"] * 2


@pytest.mark.parametrize(
    "config",
    [DdpmConfig(), DdpmConfig(time_input="fraction"), EdmConfig(time_scale=250), DiffMoEFlowConfig()],
)
def test_the_noise_level_is_that_of_the_flow_with_the_same_signal_to_noise_ratio(config):
    objective, ones, zeros = make_objective(config), torch.ones(1, 1, 1, 1), torch.zeros(1, 1, 1, 1)
    for level in 0.0, 0.013, 0.4, 0.77, 1.0:
        time = torch.tensor([objective.time_at(level)])
        signal, t = objective.model_inputs(ones, zeros, time)
        noise, _ = objective.model_inputs(zeros, ones, time)
        assert objective.flow_level(float(t)) == pytest.approx(float(noise / (signal + noise)), abs=1e-6)


def test_ddpm_doubles_its_batch_only_within_the_interval():
    sizes, alpha_bar = {}, DDPMScheduler().alphas_cumprod

    def model(x, t, condition):
        sizes[int(t[0])] = len(x)
        return x

    settings = SampleConfig(steps=20, guidance=2, guidance_interval=(0.25, 0.75))
    sample(model, noises(), LABEL, NULL, DdpmConfig(), settings)
    edm_sigmas = ((1 - alpha_bar) / alpha_bar).sqrt()
    assert sizes == {t: 4 if 1 / 3 <= edm_sigmas[t] <= 3 else 2 for t in sizes}
    assert set(sizes.values()) == {2, 4}


def test_an_interval_that_no_step_meets_is_reported(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("moediff"), "propagate", True)
    found = sampled(steps=2, guidance=2, guidance_interval=(0.61, 0.62))
    assert torch.equal(found, sampled(steps=2))
    assert "the samples are not guided" in caplog.text


@pytest.mark.parametrize("shift", [1, 3])
def test_the_sde_step_follows_the_score(shift):
    draws = noises()
    x, sigmas = next(draws).double().numpy(), [shifted(level, shift) for level in (1, 0.68, 0.36, 0.04, 0)]
    for sigma, after in pairwise(sigmas):
        v, diffusion = velocity(x, sigma, [1, 2]), 2 * sigma
        score = -(x + (1 - sigma) * v) / sigma
        x = x + (after - sigma) * (v - diffusion / 2 * score)
        if after:
            x += math.sqrt(diffusion * (sigma - after)) * next(draws).numpy()

    found = sampled(solver="sde", steps=4, shift=shift)
    assert found.dtype == torch.float32
    np.testing.assert_allclose(found, x, atol=1e-5)


@pytest.mark.parametrize(("objective", "sign"), [(FlowConfig(), 1), (DiffMoEFlowConfig(), -1)])
def test_the_sde_draws_a_gaussian_from_its_exact_velocity(objective, sign):
    mean, std = 1.5, 0.6

    def exact(x, t, _):
        """E[noise − data | x], by the conditional mean of jointly Gaussian variables."""
        sigma = t[0] / 1000 if sign == 1 else 1 - t[0]
        slope = (sigma - (1 - sigma) * std**2) / ((1 - sigma) ** 2 * std**2 + sigma**2)
        return sign * (slope * (x - (1 - sigma) * mean) - mean)

    def draws():
        return numbered_noises(0, [0], (1, 200, 200), CPU)

    found = sample(exact, draws(), {}, None, objective, SampleConfig(solver="sde", steps=250))
    # The standard errors are 0.003 and 0.002, and the step sizes add a bias of that order.
    assert float(found.mean()) == pytest.approx(mean, abs=0.01)
    assert float(found.std()) == pytest.approx(std, abs=0.01)
    # An ODE's samples would be a linear function of the first noise.
    assert np.corrcoef(found.flatten(), next(draws()).flatten())[0, 1] < 0.9


def test_an_images_sde_noise_does_not_depend_on_its_batch():
    settings, second = SampleConfig(solver="sde", steps=4), {"label": LABEL["label"][1:]}
    alone = sample(as_model(), noises([1]), second, None, FlowConfig(), settings)
    assert torch.equal(alone[0], sampled(solver="sde", steps=4)[1])


@pytest.mark.parametrize(
    ("objective", "settings", "message"),
    [
        (DdpmConfig(), {"solver": "sde"}, "Use ddpm, ddim or lcm"),
        (EdmConfig(), {"solver": "sde"}, "Use heun or euler"),
        (FlowConfig(), {"solver": "sde", "steps": 1}, "2 steps or more"),
        (FlowConfig(), {"solver": "sde", "spacing": "linspace"}, "Set the spacing to even"),
        (FlowConfig(), {"guidance_interval": [0.7, 0.2]}, "Give the lower noise level first"),
        (FlowConfig(), {"guidance_interval": [0, 700]}, "less than or equal to 1, but is 700"),
        (FlowConfig(), {"guidance_interval": [0.7]}, "two noise levels"),
        (FlowConfig(), {"guidance_interval": 0.7}, "two noise levels"),
    ],
)
def test_settings_without_a_meaning_are_refused(objective, settings, message):
    with pytest.raises(UserError, match=message):
        with_overrides(SampleConfig(), settings).require_fit(objective, 3, has_null_label=True)
