"""`eval.every`, the best checkpoint and `checkpoint.keep_steps`, in runs of the real command."""

import json
import os
import shutil
import signal
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import torch

from moediff import load_model
from moediff.checkpoint import writer
from moediff.cli.main import main
from moediff.engine.job import Compute, TrainingJob
from moediff.engine.monitor import metrics
from moediff.engine.trainer import Trainer
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.evaluation import run_scorer
from moediff.tools.evaluation.run_samples import RunSamples
from moediff.tools.evaluation.run_scorer import RunScorer
from tests.support.runs import finish, logged_metrics, saved_steps, status, stored_tensors, tiny_config

DISTANCE = "eval/frechet_distance"
# 20 samples in batches of 8 leave the last batch short, and the last round without work for some ranks.
EVAL = ["eval.every=2", "eval.features=pixels", "eval.input_size=2", "eval.samples=20", "eval.batch_size=8"]
SETTINGS = ["train.steps=5", "model.kernel=reference"]


def lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def scores(run):
    return {line["step"]: line[DISTANCE] for line in lines(run) if DISTANCE in line}


def best(run):
    return int((run / "best").resolve(strict=True).name.removeprefix("step-"))


def alone(run, *overrides, **options):
    return finish(run, *SETTINGS, *EVAL, *overrides, ranks=1, **options)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "real.npz"
    np.savez(path, np.random.default_rng(0).integers(0, 256, (150, 8, 8, 1), np.uint8))
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory, real):
    run = tmp_path_factory.mktemp("scored") / "run"
    assert "Could not" not in alone(run, f"eval.reference={real}", "log.every=3", "eval.steps=3")
    return run


def test_the_score_is_the_frechet_distance_of_what_sample_draws(run, real, tmp_path):
    options = ["--num", "24", "--batch-size", "8", "--seed", "0", "--steps", "3"]
    assert main(["sample", str(run), "--out", str(tmp_path), *options]) == 0

    def gaussian(images):
        features = (images / 255).reshape(-1, 2, 4, 2, 4).mean((2, 4)).reshape(-1, 4)
        return features.mean(0), np.cov(features.T)

    mean, covariance = gaussian(np.load(tmp_path / "samples.npz")["arr_0"][:20])
    real_mean, real_covariance = gaussian(np.load(real)["arr_0"])
    root = scipy.linalg.sqrtm(covariance @ real_covariance).real
    grey = np.sum((mean - real_mean) ** 2) + np.trace(covariance + real_covariance - 2 * root)
    assert [line["step"] for line in lines(run)] == [2, 3, 4, 5]
    assert list(scores(run)) == [2, 4, 5]
    assert scores(run)[5] == pytest.approx(3 * grey, rel=1e-5)  # Grey is repeated to three channels.
    assert f"FD-pixels at step 5: {scores(run)[5]:.5g}" in (run / "train.log").read_text()


def test_scoring_changes_nothing_in_training(run, tmp_path):
    finish(tmp_path / "plain", *SETTINGS, ranks=1)
    torch.testing.assert_close(stored_tensors(tmp_path / "plain"), stored_tensors(run), rtol=0, atol=0)
    scored = [{name: line[name] for name in line if name != DISTANCE} for line in logged_metrics(run)]
    assert scored == logged_metrics(tmp_path / "plain")[1:]


def scripted(distances):
    """Give each step a chosen score, and make scoring take a day by the speedometer's clock."""
    measure, clock, days = RunScorer.distance, metrics.time.monotonic, []

    class Clock:
        monotonic = staticmethod(lambda: clock() + 86_400 * len(days))

    def distance(scorer):
        days.append(measure(scorer))
        return distances[scorer.samples.recipe.step]

    RunScorer.distance, metrics.time = distance, Clock


def test_the_best_checkpoint_through_resume_rollback_and_new_settings(tmp_path):
    run = tmp_path / "run"

    def train(distances, *overrides):
        kept = ["checkpoint.keep=1", "checkpoint.keep_steps=[3]"]
        return alone(run, *kept, *overrides, prepare=partial(scripted, distances))

    train({2: 5.0, 4: 3.0, 6: 4.0, 7: 3.0}, "train.steps=7")
    assert (saved_steps(run), best(run)) == ([3, 4, 7], 4)
    assert lines(run)[-1]["speed/images_per_second"] > 16 * 7 / 3600
    at_best = load_model(run / "checkpoints/step-00000004").state_dict()
    torch.testing.assert_close(load_model(run / "best").state_dict(), at_best, rtol=0, atol=0)

    output = train({8: 3.5, 10: 2.0, 11: 6.0}, "train.steps=11")
    assert (saved_steps(run), best(run)) == ([3, 10, 11], 10)
    assert "3.5 (the best is 3 at step 4)" in output
    assert "Computing the features" not in output

    train({4: 9.0, 5: 9.5}, "checkpoint.resume_step=3")
    assert (saved_steps(run), best(run), scores(run)) == ([3, 4, 5], 4, {2: 5.0, 4: 9.0, 5: 9.5})

    output = train({6: 20.0, 7: 21.0}, "train.steps=7", "eval.input_size=1")
    assert (saved_steps(run), best(run)) == ([3, 4, 6, 7], 6)
    assert "The eval settings have changed" in output
    assert "was made from other images or features" in output


def test_the_settings_hold_the_shift_that_the_sampler_really_uses():
    def settings(*overrides):
        config = tiny_config("unused", "dense", "objective.kind=flow", *EVAL, *overrides)
        return RunSamples(DenoisingRecipe.from_config(config)).settings()

    assert settings("objective.shift=3") == settings("sample.shift=3") != settings()
    assert settings("objective.shift=3", "sample.shift=1") == settings()


def test_a_finished_run_is_scored_again_with_new_settings(run, real, tmp_path):
    again = shutil.copytree(run, tmp_path / "run", symlinks=True)
    alone(again, f"eval.reference={real}", "eval.steps=1")
    *earlier, last = lines(again)
    assert (earlier, best(again)) == (lines(run)[:-1], 5)
    assert (last["eval/settings"]["steps"], last["loss"]) == (1, lines(run)[-1]["loss"])
    assert json.loads((again / "metrics-discarded.jsonl").read_text()) == lines(run)[-1]


def teacher_until(last_step):
    def compute_until(steps):
        return Compute(steps, 10 * min(steps, last_step))

    make_job = DenoisingRecipe.make_job
    DenoisingRecipe.make_job = lambda recipe: replace(make_job(recipe), compute_until=compute_until)


def test_a_resume_keeps_the_past_compute_and_synthetic_data_are_not_scored(tmp_path):
    run = tmp_path / "run"
    for steps, last_taught in (2, 9), (3, 1), (4, 9):
        prepare = partial(teacher_until, last_taught)
        output = alone(run, "data.kind=synthetic", f"train.steps={steps}", prepare=prepare)
    assert [line["compute/model_flops"] / 16 for line in lines(run)] == [1, 2, 3, 4]
    assert [line["compute/teacher_flops"] / 16 for line in lines(run)] == [10, 20, 20, 30]
    assert "this run is not scored" in output
    assert not scores(run)


def stop_while_scoring(step, number=signal.SIGTERM):
    rounds = RunScorer.rounds

    def interrupted(scorer, *arguments):
        if scorer.samples.recipe.step == step:
            os.kill(os.getpid(), number)
        return rounds(scorer, *arguments)

    RunScorer.rounds = interrupted


def die_before_commit():
    writer.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.thorough
def test_no_score_is_lost_or_doubled_by_kills_and_stop_signals(run, real, tmp_path):
    other, settings = tmp_path / "run", [f"eval.reference={real}", "log.every=3", "eval.steps=3"]
    alone(other, *settings, prepare=die_before_commit, exits=-signal.SIGKILL)
    assert saved_steps(other) == []
    assert 2 in scores(other)
    for step, scored in (4, [2]), (5, [2, 4]):
        alone(other, *settings, prepare=partial(stop_while_scoring, step))
        assert (status(other), saved_steps(other)[-1], list(scores(other))) == ("interrupted", step, scored)
    alone(other, *settings)
    assert logged_metrics(other) == logged_metrics(run)
    assert (status(other), scores(other), best(other)) == ("finished", scores(run), best(run))
    assert [line["step"] for line in lines(other)] == [2, 3, 4, 5]


def test_a_kill_while_scoring_costs_no_checkpoint_that_is_due(run, real, tmp_path):
    other = tmp_path / "run"
    settings = [f"eval.reference={real}", "log.every=3", "eval.steps=3", "checkpoint.every=4"]
    for step in 4, 5:
        kill = partial(stop_while_scoring, step, signal.SIGKILL)
        alone(other, *settings, prepare=kill, exits=-signal.SIGKILL)
        assert saved_steps(other)[-1] == step
    alone(other, *settings)
    assert (logged_metrics(other), best(other)) == (logged_metrics(run), best(run))


def fail_on_one_rank():
    """After each of the first four steps, another function runs out of memory on one rank."""
    step, take_step = [0], Trainer.step

    def counted(trainer, batches):
        step[0] += 1
        return take_step(trainer, batches)

    def failing(owner, name, rank, at):
        function = getattr(owner, name)

        def call(*arguments):
            if (int(os.environ["RANK"]), step[0]) == (rank, at):
                raise torch.OutOfMemoryError(f"no room for {name}")
            return function(*arguments)

        setattr(owner, name, call)

    Trainer.step = counted
    failing(run_scorer, "features_of", rank=1, at=1)
    failing(run_scorer, "quick_frechet_distance", rank=0, at=2)
    failing(RunSamples, "images", rank=1, at=3)
    failing(TrainingJob, "held_out_losses", rank=1, at=4)


@pytest.mark.thorough
def test_one_ranks_error_makes_all_ranks_skip_a_score(tmp_path):
    run, dense = tmp_path / "run", ["model.moe=null", "parallel.expert_parallel=1", "parallel.zero_stage=2"]
    often = ["eval.every=1", "eval.reference_samples=50", "validation.samples=4", "validation.every=4"]
    finish(run, *SETTINGS, *EVAL, *dense, *often, prepare=fail_on_one_rank)
    assert (status(run), list(scores(run))) == ("finished", [4, 5])
    log = (run / "train.log").read_text()
    for name in "features_of", "quick_frechet_distance", "images", "held_out_losses":
        assert f"training goes on. OutOfMemoryError: no room for {name} (Seen by rank" in log


@pytest.mark.slow
def test_one_ranks_error_inside_a_sharded_model_ends_the_job(tmp_path):
    run, often = tmp_path / "run", ["eval.every=3", "eval.reference_samples=50", "checkpoint.every=3"]
    output = finish(
        run, *SETTINGS, *EVAL, *often, "parallel.timeout_seconds=8", prepare=fail_on_one_rank, exits=1
    )
    assert "Warning from rank 1: OutOfMemoryError: no room for images" in output
    assert "lost contact with another rank" in output
    assert (saved_steps(run), lines(run)[-1]["step"]) == ([3], 3)


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_score_is_the_same_on_any_layout(run, real, tmp_path, ranks):
    layout = ["parallel.sequence_parallel=2", "model.num_heads=4"] if ranks == 4 else []
    settings = [f"eval.reference={real}", "eval.steps=3", *layout]
    if layout:
        alone(run := tmp_path / "one", *settings, "parallel.sequence_parallel=1")
    assert "Could not" not in finish(tmp_path / "run", *SETTINGS, *EVAL, *settings, ranks=ranks)
    assert scores(tmp_path / "run") == pytest.approx(scores(run), rel=1e-3)
    assert lines(tmp_path / "run")[-1]["eval/settings"] == lines(run)[-1]["eval/settings"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_scoring_changes_nothing_on_two_ranks_in_bf16(tmp_path, stage):
    settings = [*SETTINGS, f"parallel.zero_stage={stage}", "train.precision=bf16"]
    finish(tmp_path / "plain", *settings)
    finish(tmp_path / "scored", *settings, *EVAL)
    assert list(scores(tmp_path / "scored")) == [2, 4, 5]
    plain, scored = (stored_tensors(tmp_path / name) for name in ("plain", "scored"))
    torch.testing.assert_close(scored, plain, rtol=0, atol=0)
