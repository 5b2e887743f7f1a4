import json
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moediff import load_model
from moediff.data.stream import collate
from moediff.engine.job import Compute, job_of
from moediff.engine.models import Models
from moediff.families.dit.cost import training_flops_per_sample
from moediff.moe.context import RoutingContext
from moediff.moe.counting import active_parameters
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.runs import finish, logged_metrics, tiny_config

VALIDATION = ["validation.samples=20", "validation.every=2"]  # No multiple of the batch of 16.
EVAL = ["eval.every=1", "eval.features=pixels", "eval.samples=4", "eval.reference_samples=8"]
DASHBOARDS = ["log.tensorboard=true", "log.wandb_project=test", "log.preview_every=2", "log.peak_tflops=0.5"]


def compute_until(steps):
    """As if a teacher were switched off after step 3."""
    return Compute(1e9 * steps, 5e9 * min(steps, 3))


def offline(folder):
    make_job = DenoisingRecipe.make_job
    DenoisingRecipe.make_job = lambda recipe: replace(make_job(recipe), compute_until=compute_until)
    os.environ.update(
        WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CACHE_DIR=folder, WANDB_CONFIG_DIR=folder
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three steps, a rollback to the second, and on to the fourth."""
    run, settings = (
        tmp_path_factory.mktemp("tracking") / "run",
        [*VALIDATION, *EVAL, *DASHBOARDS, "checkpoint.every=1"],
    )
    outputs = [
        finish(run, *settings, prepare=partial(offline, str(run.parent))),
        finish(
            run,
            *settings,
            "train.steps=4",
            "checkpoint.resume_step=2",
            "optimizer.lr=5e-3",
            prepare=partial(offline, str(run.parent)),
        ),
    ]
    assert "Could not" not in "".join(outputs)
    return run


def all_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_speed_memory_and_routing(run):
    last = all_metrics(run)[-1]
    flops = (6e9 + 1e9) / 2  # The mean of the two steps since the rollback.
    assert last["speed/tflops"] == pytest.approx(last["speed/images_per_second"] * flops / 2 / 1e12)
    assert last["speed/mfu"] == pytest.approx(last["speed/tflops"] / 0.5)
    assert 0 < last["speed/data_wait"] < 1
    assert last["memory/host_mib"] > 100
    assert last["expert_load/1"] == [1 / 8] * 8
    assert (last["busiest_expert/1"], last["idle_experts/1"]) == (1, 0)
    assert 0 < last["predictor_accuracy/1"] <= 1


def test_compute_and_parameters(run):
    lines, model = all_metrics(run), load_model(run)
    assert [line["compute/model_flops"] / 16e9 for line in lines] == [1, 2, 3, 4]
    assert [line["compute/teacher_flops"] / 16e9 for line in lines] == [5, 10, 15, 15]
    assert lines[-1]["compute/parameters"] == sum(each.numel() for each in model.parameters())
    assert lines[-1]["compute/active_parameters"] == active_parameters(model)


def test_the_log_shows_each_stage_the_main_loss_and_the_busiest_expert(run):
    output, last = (run.parent / "rank-0.log").read_text(), all_metrics(run)[-1]
    stages = ["Importing", "Opening the data", "kernel backend", "feature network", "Loading the weights"]
    assert sorted(stages, key=output.index) == stages
    assert f"{last['mse']:.4f}" != f"{last['loss']:.4f}"
    assert f"step 4/4  mse loss {last['mse']:.4f}  busiest expert 1.0×" in output


def test_idle_experts_are_those_that_no_rank_used(tmp_path):
    settings = ["model.moe=null", "model.patch_size=8", "train.steps=1"]
    many_experts = "model.moe={router: token_choice, num_experts: 64}"
    finish(tmp_path / "two", *settings, many_experts)
    finish(tmp_path / "one", *settings, many_experts, ranks=1)

    (two,), (one,) = all_metrics(tmp_path / "two"), all_metrics(tmp_path / "one")
    assert two["expert_load/1"] == one["expert_load/1"]
    assert 64 - 16 <= two["idle_experts/1"] == two["expert_load/1"].count(0)
    flops = training_flops_per_sample(load_model(tmp_path / "two").settings)
    assert (two["compute/model_flops"], two["compute/teacher_flops"]) == (16 * flops, 0)
    assert two["busiest_expert/1"] == 64 * max(two["expert_load/1"])


def test_held_out_loss_is_that_of_the_saved_ema_in_one_process(run):
    recipe, model = (
        DenoisingRecipe.from_config(tiny_config("unused", "diffmoe", *VALIDATION)),
        load_model(run),
    )
    batch = collate([recipe.held_out_example(number) for number in range(20)])
    with torch.no_grad():
        want = job_of(recipe).held_out_losses(Models(model, model), batch, RoutingContext(group_size=4))

    metrics = logged_metrics(run)
    assert ["held_out/loss" in line for line in metrics] == [False, True, False, True]
    assert list(want) == ["loss", *(f"noise_0.{tenths}" for tenths in "13579")]
    for name, losses in want.items():
        assert metrics[-1][f"held_out/{name}"] == pytest.approx(losses.mean().item(), rel=1e-5)


def test_training_sees_all_but_the_held_out_tenth():
    examples, read = (
        DenoisingRecipe.from_config(tiny_config("unused", "dense", "validation.samples=500")).examples,
        [],
    )
    source_read = examples.data.source.read
    examples.data.source.read = lambda index, view: read.append(index) or source_read(index, view)
    for index in range(len(examples)):
        examples.example(index, np.random.default_rng(0))
    assert len(examples.held_out) == 179
    assert sorted([*read, *examples.held_out]) == list(range(1797))


def test_tensorboard_shows_each_step_once(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    want = {line["step"]: line["loss"] for line in all_metrics(run)}
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    assert [event.value for event in events.Scalars("lr")] == pytest.approx([1e-2, 1e-2, 5e-3, 5e-3])
    assert {event.step: event.value for event in events.Scalars("loss")} == pytest.approx(want)
    assert {"held_out/noise_0.5", "speed/mfu", "idle_experts/1"} < set(events.Tags()["scalars"])
    assert events.Images("preview")[-1].step == 4


def test_tensorboard_shows_each_score_once_against_steps_and_compute(run):
    scores = [line["eval/frechet_distance"] for line in all_metrics(run)]
    axes = {"": [1, 2, 3, 4], "by_model_gflops": [16, 32, 48, 64], "by_total_gflops": [96, 192, 288, 304]}
    for folder, places in axes.items():
        events = EventAccumulator(str(run / "tensorboard" / folder)).Reload()
        (tag,) = (tag for tag in events.Tags()["scalars"] if "/frechet_distance-" in tag)
        assert [event.step for event in events.Scalars(tag)] == places
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(scores)


def test_a_resume_continues_the_same_wandb_run(run):
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{(run / 'wandb-id').read_text()}.wandb"] * 2
    last = all_metrics(run)[-1]
    assert repr(last["held_out/loss"]).encode() in files[1].read_bytes()
    for text in (
        repr(last["eval/frechet_distance"]),
        "eval_by_total_flops/frechet_distance-",
        "compute/total_flops",
    ):
        assert text.encode() in files[1].read_bytes()
    assert list(files[1].parent.glob("files/media/images/preview*.png"))


def test_a_dashboard_that_cannot_start_does_not_end_the_run(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "tensorboard").touch()
    assert "Could not start TensorBoard, and training goes on" in finish(
        tmp_path / "run", "log.tensorboard=true", ranks=1
    )
