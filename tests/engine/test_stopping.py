"""Requests to stop, and faults that must or must not end a job."""

import multiprocessing
import os
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from PIL import Image

from moediff.engine.saving import run_folder
from tests.support.faults import before_step, is_rank, send_signal, slow_writer
from tests.support.ranks import wait_for
from tests.support.runs import assert_same_run, finish, job, logged_metrics, saved_steps, status

pytestmark = pytest.mark.thorough

STEPS, ENDLESS = "train.steps=5", "train.steps=100000"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    finish(run, STEPS)
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def touch(_trainer, path):
    path.touch()


def signal_rank_and_workers(trainer, number):
    (worker,) = multiprocessing.active_children()
    os.kill(worker.pid, number)
    send_signal(trainer, number)


@pytest.mark.parametrize(("name", "rank"), [("SIGTERM", 0), ("SIGINT", 1), ("SIGUSR1", 1)])
def test_a_signal_to_one_rank_stops_all_after_their_step(unbroken, run, name, rank):
    prepare = partial(before_step, 3, rank, signal_rank_and_workers, signal.Signals[name])
    output = finish(run, STEPS, "data.workers=1", prepare=prepare)
    assert f"Stopping at step 3 for {name}" in output
    assert (saved_steps(run), status(run)) == ([3], "interrupted")

    finish(run, STEPS)
    assert status(run) == "finished"
    assert_same_run(run, unbroken)


def test_a_stop_file_stops_the_job_once(run):
    finish(run, STEPS, prepare=partial(before_step, 2, 0, touch, run / "STOP"))
    assert (saved_steps(run), status(run)) == ([2], "stopped")
    finish(run, STEPS)
    assert saved_steps(run) == [2, 5]


def test_the_time_limit(run):
    assert "for the time limit" in finish(run, ENDLESS, "train.time_limit_minutes=0.05")
    assert saved_steps(run) == [row["step"] for row in logged_metrics(run)][-1:]
    assert status(run) == "interrupted"


def test_a_second_job_is_refused_until_the_first_is_killed(run, tmp_path):
    (alias := tmp_path / "second" / "run").parent.mkdir()
    alias.symlink_to(run)
    with job(run, ENDLESS, "data.workers=1", "checkpoint.every=2") as first:
        wait_for(lambda: saved_steps(run))
        assert f"in use by another job (process {first.processes[0].pid} on" in finish(alias, exits=2)
    assert "Resuming from" in finish(alias, "train.steps=1")


def work_in_own_folder(folder):
    os.chdir(folder / os.environ["RANK"])
    run_folder.SECONDS_TO_BECOME_VISIBLE = 0.5


@pytest.mark.parametrize(
    ("images", "settings", "message"),
    [
        ([], ["output_dir=run"], "run is not the same folder on every host"),
        (["0/data/a/1.png"], ["data={kind: folder, path: data}"], "data.path is data, which does not exist"),
        (
            ["0/data/a/1.png", "1/data/a/2.png"],
            ["data={kind: folder, path: data}"],
            "hosts see different data",
        ),
    ],
)
def test_hosts_with_other_files_are_refused(run, tmp_path, images, settings, message):
    for name in ("0/data/a", "1", *(["1/data/a"] if len(images) == 2 else [])):
        (tmp_path / name).mkdir(parents=True)
    for name in images:
        Image.new("L", (8, 8)).save(tmp_path / name)

    output = finish(run, *settings, prepare=partial(work_in_own_folder, tmp_path), exits=2)

    assert output.count(message) == 2
    assert ("Seen by rank 1" in output) == (len(images) < 2)
    assert not list(tmp_path.rglob("metrics.jsonl"))


def spoil(_trainer, folder):
    for path in folder.iterdir():
        path.write_text("not an image")


def test_an_unreadable_image_ends_the_job_after_a_save(run, tmp_path):
    (folder := tmp_path / "data/a").mkdir(parents=True)
    Image.new("L", (8, 8)).save(folder / "1.png")
    data = "data.kind=folder", f"data.path={folder.parent}"

    output = finish(run, STEPS, *data, prepare=partial(before_step, 3, 0, spoil, folder), exits=2)

    assert "1.png" in output
    assert saved_steps(run) == [3]


def fail_in_all_to_all(_trainer, fault):
    dist.all_to_all_single = lambda *_, **__: time.sleep(600) if fault == "stuck" else os._exit(9)


@pytest.mark.parametrize(("fault", "its_status"), [("stuck", None), ("dead", 9)])
def test_a_rank_lost_in_the_all_to_all_ends_the_others(run, fault, its_status):
    prepare = partial(before_step, 2, 1, fail_in_all_to_all, fault)
    with job(run, STEPS, "parallel.timeout_seconds=4", ranks=4, prepare=prepare) as started:
        output = started.expect(1, its_status, 1, 1, timeout=60)
    assert output.count("lost contact with another rank") == 3
    assert "Traceback" not in output


def test_a_save_that_never_ends_fails_the_job(run):
    with job(run, STEPS, "parallel.timeout_seconds=3", prepare=partial(slow_writer, 600, rank=1)) as started:
        assert "Saving step 5 outlasted" in started.expect(1, 1)


def poison_weights(trainer, name):
    for shard in trainer.model.stage.held:
        if shard.name == name and is_rank(1):
            shard.weights.fill_(torch.inf)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_streak_of_non_finite_steps_names_the_first_module(run, stage):
    prepare = partial(before_step, 3, 1, poison_weights, "blocks.1.mlp.experts.down_bias")
    settings = STEPS, "train.max_skipped_steps=3", "checkpoint.every=2", f"parallel.zero_stage={stage}"

    output = finish(run, *settings, prepare=prepare, exits=1)

    assert output.count("Skipped a batch after step 2") == 3
    assert "OVERFLOW" not in output
    assert "is in the output of blocks.1.mlp.experts on rank 1" in output
    assert saved_steps(run) == [2]


def break_previews_and_metrics(trainer, run):
    def run_out_of_memory(module, *_):
        if not module.training:
            raise torch.OutOfMemoryError("no room for a preview")

    trainer.model.module.blocks[1].mlp.register_forward_hook(run_out_of_memory)
    if is_rank(0):
        (run / "metrics.jsonl").unlink()
        (run / "metrics.jsonl").mkdir()


def test_failing_previews_and_metrics_leave_training_as_it_was(unbroken, run):
    output = finish(
        run,
        STEPS,
        "log.preview_every=1",
        prepare=partial(before_step, 2, None, break_previews_and_metrics, run),
    )

    assert output.count("Could not make the preview") == output.count("Could not record the metrics") == 4
    (run / "metrics.jsonl").rmdir()
    (run / "metrics.jsonl").symlink_to(unbroken / "metrics.jsonl")
    assert_same_run(run, unbroken)


@pytest.mark.parametrize(("name", "previews"), [("SIGUSR1", ["step-00000002.png"]), ("SIGTERM", [])])
def test_only_a_signal_that_leaves_time_is_followed_by_a_preview(run, name, previews):
    prepare = partial(before_step, 2, 0, send_signal, signal.Signals[name])
    finish(run, STEPS, "log.preview_every=100", ranks=1, prepare=prepare)
    assert [file.name for file in run.glob("previews/*")] == previews
    assert saved_steps(run) == [2]


def test_a_folder_whose_checkpoints_could_not_be_read_is_refused_at_the_start(tmp_path):
    (tmp_path / "caf\udce9").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "caf\udce9")
    assert "caf\\xe9/run is not UTF-8" in finish(tmp_path / "link" / "run", ranks=1, exits=2)
