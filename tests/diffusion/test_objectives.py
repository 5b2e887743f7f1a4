from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from scipy import stats

from moediff.diffusion.config import DdpmConfig, DiffMoEFlowConfig, FlowConfig, SampleConfig
from moediff.diffusion.ddpm import Ddpm
from moediff.diffusion.ddpm_schedule import kept_timesteps
from moediff.diffusion.flow import Flow, sampling_levels
from moediff.diffusion.sampling import numbered_labels, numbered_noises, sample
from moediff.seeding import normal_pair, random_stream
from tests.support.upstream import VECTORS, assert_matches, load_case

WANT = load_file(VECTORS / "objectives.safetensors")
DATA, NOISE = WANT["data/z"], WANT["data/noise"]


@pytest.fixture(scope="module")
def model():
    return load_case("dit")[0].eval()


def trajectory(model, objective, steps=4, **settings):
    """The state after each step, for a solver with one evaluation a step."""
    seen = []

    def recording(x, t, condition):
        if condition["label"][0] != 1000:
            seen.append(x[:2])
        return model(x, t, condition["label"]).sample

    noises = iter([WANT["sample/noise"], *WANT["sample/ddpm/step_noise"]])
    condition, null = {"label": WANT["sample/y"]}, {"label": torch.full_like(WANT["sample/y"], 1000)}
    final = sample(recording, noises, condition, null, objective, SampleConfig(steps=steps, **settings))
    return torch.stack([*seen[1:], final])


def levels(config, variates):
    return torch.tensor([Flow(config).noise_level(variate) for variate in variates.tolist()])


@pytest.mark.parametrize(
    ("key", "variate", "config"),
    [
        ("logit_normal_default", "normal", FlowConfig()),
        ("logit_normal", "normal", FlowConfig(logit_mean=0.3, logit_std=1.2, sigmoid_scale=1.5)),
        ("mode", "uniform", FlowConfig(timestep_sampler="mode")),
        ("shift_sigma", "uniform", FlowConfig(timestep_sampler="uniform", shift=3)),
    ],
)
def test_timestep_samplers(key, variate, config):
    assert_matches(levels(config, WANT[f"time/{variate}"]), WANT[f"time/{key}"])

    random, twin = random_stream(0), random_stream(0)
    variates = twin.standard_normal(9) if variate == "normal" else twin.random(9)
    assert_matches(torch.tensor([Flow(config).draw_time(random) for _ in range(9)]), levels(config, variates))


def test_shifted_timesteps():
    config = FlowConfig(timestep_sampler="uniform", shift=3)
    zeros = torch.zeros(12, 1, 1, 1)
    assert_matches(
        Flow(config).model_inputs(zeros, zeros, levels(config, WANT["time/uniform"]))[1], WANT["time/shift_t"]
    )


def test_flow_loss(model):
    config = FlowConfig(timestep_sampler="uniform", shift=2)
    flow, sigma = Flow(config), levels(config, WANT["flow/u"])
    noised, t = flow.model_inputs(DATA, NOISE, sigma)

    assert_matches(t, WANT["flow/t"])
    assert_matches(noised, WANT["flow/x_t"])
    assert flow.errors(WANT["flow/target"], DATA, NOISE, sigma)["mse"].max() < 1e-12
    assert_matches(
        flow.errors(model(noised, t, WANT["data/y"]).sample, DATA, NOISE, sigma)["mse"].mean(),
        WANT["flow/loss"],
    )


def test_diffmoe_flow_loss(model):
    flow, sigma = Flow(DiffMoEFlowConfig()), 1 - WANT["flow/u"]
    output = model(*flow.model_inputs(DATA, NOISE, sigma), WANT["data/y"]).sample
    assert_matches(flow.errors(output, DATA, NOISE, sigma)["mse"].mean(), WANT["flow_diffmoe/loss"])


def test_ddpm_loss_and_its_gradient():
    ddpm, time, output = (
        Ddpm(DdpmConfig()),
        WANT["ddpm/t"].float(),
        WANT["ddpm/model_output"].clone().requires_grad_(),
    )
    errors = ddpm.errors(output, DATA, NOISE, time)
    loss = sum(error.mean() for error in errors.values())

    assert_matches(ddpm.model_inputs(DATA, NOISE, time)[0], WANT["ddpm/x_t"])
    for name, got in {
        **errors,
        "loss": loss,
        "grad_model_output": torch.autograd.grad(loss, output)[0],
    }.items():
        assert_matches(got, WANT[f"ddpm/{name}"], name)
    assert list(ddpm.errors(output[:, :4], DATA, NOISE, time)) == ["mse"]


def test_ddpm_draws_every_timestep():
    ddpm, random = Ddpm(DdpmConfig(num_train_timesteps=5)), random_stream(0)
    assert {ddpm.draw_time(random) for _ in range(100)} == {0, 1, 2, 3, 4}


def test_euler_with_guidance(model):
    assert_matches(torch.tensor(sampling_levels(4, 1)), WANT["sample/flow_cfg/sigmas"])
    assert_matches(trajectory(model, FlowConfig(), guidance=1.5), WANT["sample/flow_cfg/trajectory"])


def test_sampling_shift_replaces_the_training_shift(model):
    want = WANT["sample/flow_shift/trajectory"]  # Upstream multiplies its two shifts, 2 and 1.5.
    assert_matches(torch.tensor(sampling_levels(4, 3)), WANT["sample/flow_shift/sigmas"])
    assert_matches(trajectory(model, FlowConfig(shift=2), shift=3), want)
    assert_matches(trajectory(model, FlowConfig(shift=3)), want)


@pytest.mark.parametrize("solver", ["euler", "heun"])
def test_solvers_in_diffmoes_convention(model, solver):
    got = trajectory(model, DiffMoEFlowConfig(), solver=solver, guidance=1.5)[-1]
    assert_matches(got, WANT[f"sample/flow_diffmoe_{solver}/final"])


@pytest.mark.parametrize(("solver", "key"), [(None, "ddpm"), ("ddim", "ddim")])
def test_ddpm_solvers_guide_three_channels(model, solver, key):
    settings = {"steps": 5, "solver": solver, "guidance": 1.5}
    got = trajectory(model, DdpmConfig(), guided_channels=3, **settings)
    for state, want in zip(got, WANT[f"sample/{key}/trajectory"], strict=True):
        assert_matches(state, want)

    first_with_all = trajectory(model, DdpmConfig(), **settings)[0]
    assert torch.equal(first_with_all[:, :3], got[0, :, :3])
    assert not torch.allclose(first_with_all[:, 3], got[0, :, 3])


@pytest.mark.parametrize(("steps", "key"), [(5, "timesteps"), (35, "timesteps_35"), (250, "timesteps_250")])
def test_kept_timesteps(steps, key):
    assert kept_timesteps(1000, steps) == WANT[f"sample/ddpm/{key}"].tolist()


def test_without_a_learned_variance_ddpm_takes_the_upper_bound(model):
    def with_variance(value):
        def changed(x, t, y):
            noise = model(x, t, y).sample[:, :4]
            return SimpleNamespace(
                sample=noise if value is None else torch.cat([noise, 0 * noise + value], dim=1)
            )

        return trajectory(changed, DdpmConfig())

    assert_matches(with_variance(None), with_variance(1))


def test_guidance_zero_is_the_unconditional_model(model):
    unconditional = trajectory(lambda x, t, y: model(x, t, torch.full_like(y, 1000)), FlowConfig())
    assert_matches(trajectory(model, FlowConfig(), guidance=0), unconditional)


def test_each_image_has_noise_and_a_label_of_its_own():
    def noises(seed, numbers):
        stream = numbered_noises(seed, numbers, (1, 2, 2), torch.device("cpu"))
        return torch.stack([next(stream), next(stream)], dim=1)

    noise = noises(0, range(4))
    assert torch.equal(noises(0, range(2, 4)), noise[2:])
    assert not any(torch.equal(a, b) for a, b in pairwise(noise.flatten(0, 1)))
    assert not torch.isin(noises(1, range(4)), noise).any()

    labels = numbered_labels(0, range(60), 4, SampleConfig(labels="random"))
    assert numbered_labels(0, range(50, 60), 4, SampleConfig(labels="random")) == labels[50:]
    assert set(labels) == {0, 1, 2, 3}
    assert labels != numbered_labels(0, range(60), 4, SampleConfig()) == [0, 1, 2, 3] * 15


def test_normal_pair_is_two_independent_standard_normals():
    first, second = normal_pair(random_stream(0), (50_000,))
    for values in first, second, (first + second) / 2**0.5:
        assert stats.kstest(values, "norm").pvalue > 0.01
    assert abs(stats.pearsonr(first**2, second**2).statistic) < 0.02
