"""One distillation step in one process: against PixArt's trainer, and against the formulas for flow."""

import copy
from itertools import count

import pytest
import torch

from moediff.data.stream import ExampleStream
from moediff.diffusion.config import FlowConfig, SampleConfig
from moediff.diffusion.consistency import boundary_scalings
from moediff.diffusion.sampling import sample
from moediff.engine.job import job_of
from moediff.engine.models import Models
from moediff.errors import UserError
from moediff.inference.loading import load_model
from moediff.moe.context import RoutingContext
from moediff.recipes.lcm.config import LcmSettings
from moediff.recipes.registry import load_recipe_config, recipe_class
from tests.support.lcm import (
    assert_matches,
    captioned,
    lcm_recipe,
    reader,
    recorded_batch,
    recorded_recipe,
    save_recorded_teacher,
    save_teacher,
    vectors,
)
from tests.support.lora import noise
from tests.support.plain import filled

STEP = vectors("step")


class Watched:
    def __init__(self, model):
        self.model, self.calls = model, []

    def __call__(self, *arguments, **options):
        output = self.model(*arguments, **options)
        self.calls.append((arguments, options, output.sample))
        return output


def watched_models(recipe, student, target):
    def frozen(read):
        return Watched(filled(recipe.build_model(), read).eval().requires_grad_(False))

    module = filled(recipe.build_model(), student).train()
    teacher = frozen(job_of(recipe).frozen_models["teacher"].read)
    return Models(Watched(module), module, {"teacher": teacher}, frozen(target))


def random_models(recipe):
    return watched_models(recipe, *(lambda *part, seed=seed: noise(*part, seed) for seed in (1, 2)))


def first_batch(recipe, size=16):
    return ExampleStream(recipe.examples, 0).batch(range(size))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return save_recorded_teacher(tmp_path_factory.mktemp("recorded"))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("dense"), "dense")


def test_every_intermediate_matches_pixart_sample_by_sample(recorded):
    recipe, batch = recorded_recipe("unused", recorded), recorded_batch()
    models = watched_models(recipe, reader("student"), reader("target"))
    guesses = recipe.guesses(models.handle, batch["data"], batch)
    ((noisy,), student_options, _), ((x_prev,), target_options, _) = (
        *models.trained.calls,
        *models.average.calls,
    )
    conditional, unconditional = models.frozen["teacher"].calls[0][2][:, :4].chunk(2)
    found = {
        "noisy": noisy,
        "teacher_eps_cond": conditional,
        "teacher_eps_uncond": unconditional,
        "x_prev": x_prev,
        "student_pred": guesses.student,
        "target": guesses.target,
    }
    for name, values in found.items():
        for got, want in zip(values, STEP[name], strict=True):
            assert_matches(got, want)
    for place, time in (("start", student_options["timestep"]), ("end", target_options["timestep"])):
        assert time.tolist() == STEP[f"t_{place}"].tolist()
        wanted = STEP[f"c_skip_{place}"], STEP[f"c_out_{place}"]
        torch.testing.assert_close(boundary_scalings(time), wanted, rtol=1e-5, atol=0)

    grid, alpha_bar = recipe.consistency.grid.long(), recipe.consistency.ddpm.alpha_bar
    assert grid[1:].tolist() == STEP["grid_timesteps"].tolist()
    for got, name in ((alpha_bar, "alphas_cumprod"), (alpha_bar[grid[:-1]], "grid_alpha_prev")):
        torch.testing.assert_close(got, STEP[name], rtol=1e-5, atol=0, check_dtype=False)


@pytest.mark.parametrize("loss", ["huber", "l2"])
def test_losses_and_gradients_match_pixart(recorded, loss):
    recipe = recorded_recipe("unused", recorded, f"lcm.loss={loss}")
    models = watched_models(recipe, reader("student"), reader("target"))
    (value,) = job_of(recipe).losses(models, recorded_batch(), RoutingContext()).losses.values()
    value.backward()
    gradients = {name: weight.grad for name, weight in models.module.named_parameters()}
    names = [key.partition(".")[2] for key in STEP if key.startswith(f"grad_{loss}.")]

    assert_matches(value, STEP[f"loss_{loss}"])
    assert_matches(torch.nn.utils.get_total_norm(gradients.values()), STEP[f"grad_norm_{loss}"], 1e-4)
    assert len(names) == 8
    for name in names:
        assert_matches(gradients[name], STEP[f"grad_{loss}.{name}"], 1e-4)


def test_the_null_caption_can_keep_its_own_mask(recorded):
    recipe = recorded_recipe("unused", recorded, "lcm.null_mask=empty")
    null = recipe.null(recipe.condition(recorded_batch()))
    assert null["mask"].tolist() == [[1, 0, 0, 0, 0, 0]] * 4


@pytest.mark.parametrize(("kind", "shift"), [("flow", 1), ("flow", 3), ("diffmoe_flow", 1)])
def test_a_flow_teacher_takes_one_guided_euler_step(tmp_path, kind, shift):
    teacher = save_teacher(tmp_path, "dense", objective={"kind": kind})
    recipe = lcm_recipe("unused", teacher, f"objective.shift={shift}", "lcm.loss=l2")
    models, batch = random_models(recipe), first_batch(recipe, 10) | {"interval": torch.arange(10)}

    def velocity(watched, x, sigma, labels=batch["label"]):
        if kind == "flow":
            return watched.model(x, 1000 * sigma.flatten(), labels).sample[:, :1]
        return -watched.model(x, 1 - sigma.flatten(), labels).sample[:, :1]

    even = torch.linspace(0, 1, 11).view(-1, 1, 1, 1)
    levels = shift * even / (1 + (shift - 1) * even)
    start, end = levels[1:], levels[:-1]
    x = (1 - start) * batch["data"] + start * batch["noise"]
    unconditional = velocity(models.frozen["teacher"], x, start, torch.full((10,), 10))
    guided = unconditional + 3 * (velocity(models.frozen["teacher"], x, start) - unconditional)
    earlier = x - (start - end) * guided
    student = x - start * velocity(models.trained, x, start)
    target = earlier - end * velocity(models.average, earlier, end)

    loss = job_of(recipe).losses(models, batch, RoutingContext()).losses["consistency"]
    assert_matches(loss, (student - target).square().mean())


def test_a_flow_student_alternates_its_guess_with_fresh_noise():
    noises = (torch.full((1, 1, 1, 1), float(value)) for value in count(1))
    settings = SampleConfig(solver="lcm", steps=2, grid_steps=10)
    result = sample(lambda x, t, _: x * t / 4000, noises, {}, None, FlowConfig(), settings)

    noised = 0.5 * (1 - 1 / 4) + 0.5 * 2
    assert result.item() == pytest.approx(noised - 0.5 * noised / 8)


def test_a_dropped_prompt_is_dropped_for_all_three(dense):
    assert (first_batch(lcm_recipe("unused", dense), 200)["label"] < 10).all()
    recipe = lcm_recipe("unused", dense, "prompt_dropout=0.5")
    models, batch = random_models(recipe), first_batch(recipe)
    job_of(recipe).losses(models, batch, RoutingContext())

    assert 0 < (batch["label"] == 10).sum() < 16
    for watched in (models.trained, models.average, models.frozen["teacher"]):
        assert torch.equal(watched.calls[0][0][2][:16], batch["label"])


def test_every_interval_is_drawn(dense):
    assert set(first_batch(lcm_recipe("unused", dense), 200)["interval"].tolist()) == set(range(10))


def test_routers_keep_their_losses_and_their_final_capacity(tmp_path):
    recipe = lcm_recipe("unused", save_teacher(tmp_path, "diffmoe"))
    models, batch = random_models(recipe), first_batch(recipe)
    first, late = (job_of(recipe).losses(models, batch, RoutingContext(step=step)) for step in (0, 100))

    assert first.losses.keys() == {"consistency", "capacity"}
    assert first.router_statistics.keys() == {"blocks.1.mlp.router"}
    torch.testing.assert_close(first.losses, late.losses, rtol=0, atol=0)


def test_lcm_lora_is_lcm_with_its_base_as_teacher_and_itself_as_target(tmp_path):
    base = save_teacher(tmp_path, "diffmoe")
    adapted, whole = lcm_recipe("unused", base, "recipe=lcm_lora", "lora.rank=2"), lcm_recipe("unused", base)
    student, batch = filled(adapted.build_model(), adapted.initial_weights()).train(), first_batch(whole)
    separate = Models(student, student, {"teacher": load_model(base)}, copy.deepcopy(student).eval())
    wanted = whole.guesses(separate.handle, batch["data"], batch)
    found = adapted.guesses(Models(student, student).handle, batch["data"], batch)

    torch.testing.assert_close(found[:2], wanted[:2])
    assert (found.student.requires_grad, found.target.requires_grad, student.training) == (True, False, True)
    assert not job_of(adapted).losses(Models(student, student), batch, RoutingContext()).router_statistics


def test_a_student_is_sampled_in_four_steps_without_guidance(tmp_path):
    teacher = save_teacher(tmp_path, "dense", sample={"solver": "heun", "guidance": 2, "shift": 3})
    settings = lcm_recipe("unused", teacher).config.sample
    assert settings == SampleConfig(solver="lcm", steps=4, grid_steps=10, weights="live")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("base.path=", "base.path"),
        ("base.path=/no/such/run", "base.path: .*/no/such/run"),
        ("base.checksum=0123", "but base.checksum is 0123"),
        ("lcm.loss=l1", "lcm.loss should be 'huber' or 'l2'"),
        ("ema.enabled=false", "The EMA is the student's target"),
        ("sample.solver=euler", "sampled by the lcm solver"),
        ("sample.grid_steps=20", r"lcm.grid_steps \(10\)"),
        ("sample.steps=11", "at most the 10 steps"),
        ("objective.timestep_sampler=uniform", "keeps its teacher's objective.timestep_sampler"),
    ],
)
def test_refused_settings(dense, override, message):
    with pytest.raises(UserError, match=message):
        lcm_recipe("unused", dense, override)


@pytest.mark.parametrize(
    ("overrides", "usage", "message"),
    [
        ([], {"sample": {"solver": "lcm", "steps": 4}}, "is a consistency model"),
        ([], {"objective": {"kind": "edm"}}, "needs a ddpm or flow objective"),
        ([], {"objective": {"kind": "ddpm", "num_train_timesteps": 25}}, "does not divide the 25 timesteps"),
        (
            ["model.class_dropout_prob=0", "sample.guidance=1"],
            {},
            "lcm.guidance is 3, but .* has no null condition",
        ),
    ],
)
def test_refused_teachers(tmp_path, overrides, usage, message):
    with pytest.raises(UserError, match=message):
        lcm_recipe("unused", save_teacher(tmp_path, "dense", *overrides, **usage))


@pytest.mark.parametrize("name", ["lcm", "lcm_lora"])
def test_an_untrained_teacher_is_refused(tmp_path, name):
    save_teacher(tmp_path, "dense")
    model = load_model(tmp_path)
    type(model).from_config(model.config).save_pretrained(tmp_path / "transformer")
    with pytest.raises(UserError, match=r"is untrained: its head\.linear\.weight is all zeros"):
        lcm_recipe("unused", tmp_path, f"recipe={name}")


@pytest.mark.parametrize("name", ["pixart_lcm", "pixart_lcm_lora"])
def test_the_published_configs_suit_a_tiny_teacher(recorded, name):
    overrides = [
        f"base.path={recorded / 'pipeline'}",
        *captioned(recorded / "images"),
        *(
            "data.stored_latents=false",
            "data.stored_captions=false",
            "data.buckets=false",
            "data.max_ratio=4.5",
        ),
        "train.global_batch_size=4",
    ]
    config = load_recipe_config(name, overrides, print)
    recipe = recipe_class(config.recipe).from_config(config)
    student = filled(recipe.build_model(), recipe.initial_weights())
    models = Models(student, student, {"teacher": student}, student)

    assert config.lcm == LcmSettings()
    assert job_of(recipe).losses(models, first_batch(recipe, 4), RoutingContext()).losses["consistency"] > 0
