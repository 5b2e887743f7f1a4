from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats

from moediff.diffusion.augmentation import Augmentation
from moediff.diffusion.config import DdpmConfig, EdmConfig, FlowConfig, SampleConfig
from moediff.diffusion.ddpm import Ddpm
from moediff.diffusion.edm import Edm
from moediff.diffusion.objective import per_sample
from moediff.seeding import random_stream

assert_close = partial(torch.testing.assert_close, rtol=3e-5, atol=3e-5)
FRACTION = DdpmConfig(time_input="fraction")


def vectors(name):
    return load_file(Path(__file__).parents[1] / "parity/pixel" / f"{name}.safetensors")


def stand_in(x, time, gain=1):
    c = per_sample(time)
    return gain * (0.4 + 0.6 * (2 * c).tanh()) * x + 0.1 * x.roll(1, -1).tanh() + 0.05 * (3 * c).sin()


def sampled(objective, noises, **settings):
    """The result in [0, 1], and the network's inputs at each call."""
    calls = []

    def recording(x, time):
        calls.append((x, time))
        return stand_in(x, time)

    noises = iter(noises)
    result = objective.sample(recording, noises, SampleConfig(**{"clip": True} | settings))
    assert next(noises, None) is None
    return (result + 1) / 2, *map(torch.stack, zip(*calls, strict=True))


def check_loss(objective, want, time):
    data, gain = 2 * want["image"] - 1, torch.ones((), requires_grad=True)
    x, t = objective.model_inputs(data, want["noise"], time)
    loss = objective.errors(stand_in(x, t, gain), data, want["noise"], time)["mse"].mean()
    assert_close(t, want["net_time"])
    assert_close(loss, want["loss"].squeeze())
    assert_close(torch.autograd.grad(loss, gain)[0], want["grad_g"].squeeze())
    return x


def test_ddpm_loss():
    want, ddpm = vectors("ddpm_loss"), Ddpm(FRACTION)
    assert_close(ddpm.alpha_bar.float(), want["alpha_bar"][1:])
    assert_close(check_loss(ddpm, want, want["t"] - 1.0), want["x_t"])


def test_edm_loss():
    want, edm = vectors("edm_loss"), Edm(EdmConfig())

    class Recorded:
        standard_normal = iter(want["n"].tolist()).__next__

    sigma = torch.tensor([edm.draw_time(Recorded) for _ in want["n"]])
    assert_close(sigma, want["sigma"])
    assert_close(check_loss(edm, want, sigma), want["net_in"])
    assert_close(edm.denoise(stand_in, want["x_noisy"], sigma), want["denoised"])


@pytest.mark.parametrize(("case", "steps", "eta"), [("n10", 10, 0), ("n100", 100, 0), ("n10_eta1", 10, 1)])
def test_ddim(case, steps, eta):
    want, settings = vectors("ddim"), {"solver": "ddim", "spacing": "leading", "steps": steps, "eta": eta}
    noises = [want["x_init"], *want.get(f"{case}.z", [])]
    image, states, times = sampled(Ddpm(FRACTION), noises, **settings)
    assert_close(times[:, 0], want[f"{case}.t"] / 1000)
    assert_close(states, want[f"{case}.x"])
    assert_close(image, want[f"{case}.image"])
    assert (sampled(Ddpm(FRACTION), noises, clip=False, **settings)[0] - image).abs().max() > 0.1


def test_ddim_takes_as_many_steps_as_asked():
    noises = [vectors("ddim")["x_init"]]
    times = sampled(Ddpm(FRACTION), noises, solver="ddim", spacing="leading", steps=300)[2]
    assert (1000 * times[:, 0]).round().tolist() == list(range(898, 0, -3))


def test_ancestral():
    want, ddpm = (
        vectors("ddpm_ancestral"),
        Ddpm(DdpmConfig(num_train_timesteps=50, beta_end=0.2, time_input="fraction")),
    )
    image, states, _ = sampled(ddpm, [want["x_init"], *want["z"]], solver="ddpm", steps=50)
    assert_close(states, want["x"])
    assert_close(image, want["image"])


@pytest.mark.parametrize(("case", "steps", "eta"), [("n18", 18, 0), ("n5", 5, 0), ("n18_eta1", 18, 1)])
def test_heun(case, steps, eta):
    want, edm = vectors("edm_heun"), Edm(EdmConfig())
    schedule = want[f"{case}.schedule"]
    # DDAE draws at every step, also where it adds nothing.
    churn = want[f"{case}.z"][(schedule[:-1] >= 0.01) & (schedule[:-1] <= 1)] if eta else []
    image, inputs, times = sampled(edm, [want["x_init"], *churn], steps=steps, eta=eta)
    sigmas = (4 * times[:, 0]).exp()

    assert_close(torch.tensor(edm.sigmas(steps)), schedule)
    assert_close(sigmas, want[f"{case}.sigma"])
    assert_close(inputs * (sigmas**2 + 0.25).sqrt().view(-1, 1, 1, 1, 1), want[f"{case}.x"])
    assert_close(image, want[f"{case}.image"])


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("heun", 2)])
def test_edm_solvers_converge_at_their_order(solver, order):
    """For normal data with std `sigma_data`, the best network outputs 0 and the ODE only rescales x."""
    edm, start = Edm(EdmConfig()), torch.ones(1, 1, 1, 1)
    coarse, fine = (
        edm.sample(lambda x, _: 0 * x, iter([start]), SampleConfig(solver=solver, steps=steps)).item() - 0.5
        for steps in (40, 80)
    )
    assert coarse / fine == pytest.approx(2**order, rel=0.1)


def test_augmentation():
    want = vectors("edm_augment")
    columns = [want[key] for key in ("flip_x", "flip_y", "u", "theta", "v", "phi")] + list(want["shift"].T)
    for draws, label, out in zip(torch.stack(columns, 1).tolist(), want["label"], want["out"], strict=True):
        augmentation = Augmentation(*draws)
        np.testing.assert_allclose(augmentation.label(), label, rtol=0, atol=1e-6)
        np.testing.assert_allclose(augmentation.apply(want["x"][0].numpy()), out, rtol=0, atol=0.04)


def test_each_transform_has_a_gate_of_its_own():
    random = random_stream(0)
    draws = np.array([Augmentation.draw(random, 0.3) for _ in range(5000)], dtype=float)
    fired = draws != 0
    np.testing.assert_allclose(fired.mean(0), [0.5, 0.15, 0.3, 0.3, 0.3, 0.15, 0.3, 0.3], atol=0.025)
    np.testing.assert_allclose(np.corrcoef(fired[:, [0, 1, 2, 3, 4, 6]].T), np.eye(6), atol=0.05)
    assert (fired[:, 6] == fired[:, 7]).all()
    assert (fired[:, 5] <= fired[:, 4]).all()
    normal, turn = stats.norm.cdf, stats.uniform(-np.pi, 2 * np.pi).cdf
    for column, law in {2: normal, 3: turn, 4: normal, 5: turn, 6: normal, 7: normal}.items():
        assert stats.kstest(draws[fired[:, column], column], law).pvalue > 0.001


@pytest.mark.parametrize(
    ("objective", "settings", "message"),
    [
        (EdmConfig(), {"steps": 1}, "2 steps or more"),
        (EdmConfig(), {"solver": "ddim"}, "heun or euler"),
        (EdmConfig(), {"shift": 2}, "shift is for flow"),
        (DdpmConfig(), {"solver": "ddim", "steps": 1001}, "2 to 1000 steps"),
        (DdpmConfig(), {"eta": 0.5}, "eta is for the ddim solver"),
        (FlowConfig(), {"solver": "heun", "eta": 0.5}, "eta is for the ddim solver"),
        (FlowConfig(), {"clip": True}, "clip is for ddpm and edm"),
    ],
)
def test_settings_that_a_sampler_cannot_honour_are_refused(objective, settings, message):
    with pytest.raises(ValueError, match=message):
        SampleConfig(**settings).check_against(objective, 3, has_null_label=False)
