"""Whatever happens to a job or its files, repeating the command ends with the unbroken run's weights."""

import os
import random
import shutil
import subprocess
import time
from functools import partial

import pytest

from moediff.checkpoint import writer
from moediff.checkpoint.folders import checkpoint_folder
from tests.support.faults import slow_writer
from tests.support.ranks import wait_for
from tests.support.runs import assert_same_run, finish, job, saved_steps

SETTINGS = ["train.steps=12", "checkpoint.every=2", "checkpoint.keep=2"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    finish(run, *SETTINGS)
    return run


def has_begun_step(run, step):
    return (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") >= step - 1


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in range(20)]
)
def test_sigkill(unbroken, tmp_path, seed):
    """Odd seeds strike while a save is under way. The launcher would then end the other rank."""
    run, chance = tmp_path / "run", random.Random(seed)
    step, victim = chance.randrange(2, 9, 2), chance.randrange(2)
    unfinished = checkpoint_folder(run, step).with_suffix(".partial")
    with job(run, *SETTINGS, prepare=partial(slow_writer, 0.5, step) if seed % 2 else None) as started:
        wait_for(unfinished.exists if seed % 2 else partial(has_begun_step, run, step))
        time.sleep(chance.uniform(0, 0.1))
        started.processes[victim].kill()
    assert unfinished.exists() or seed % 2 == 0
    survivors = saved_steps(run)

    output = finish(run, *SETTINGS)

    assert (
        f"Resuming from {checkpoint_folder(run, survivors[-1])}" if survivors else "again from step 0"
    ) in output
    assert not survivors or survivors[-1] >= step - 4
    assert_same_run(run, unbroken)
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step-00000010", "step-00000012"]


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


DAMAGE = {
    "truncated shard": lambda folder: os.truncate(folder / "rank-00000.safetensors", 50_000),
    "flipped byte": lambda folder: flip_last_byte(folder / "rank-00001.safetensors"),
    "missing manifest": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(unbroken, tmp_path, damage):
    run = shutil.copytree(unbroken, tmp_path / "run")
    DAMAGE[damage](checkpoint_folder(run, 12))

    output = finish(run, *SETTINGS)

    assert "step-00000012 is damaged" in output
    assert f"Resuming from {checkpoint_folder(run, 10)}" in output
    assert saved_steps(run / "set-aside/1") == [12]
    assert_same_run(run, unbroken)


def test_with_no_whole_checkpoint_the_run_does_not_restart(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for step in (10, 12):
        DAMAGE["flipped byte"](checkpoint_folder(run, step))

    assert "Cannot resume" in finish(run, *SETTINGS, exits=2)
    assert saved_steps(run) == [10, 12]
    assert (run / "metrics.jsonl").read_bytes() == (unbroken / "metrics.jsonl").read_bytes()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk(unbroken, tmp_path, small_disk):
    run = tmp_path / "run"
    run.symlink_to(small_disk)
    finish(run, *SETTINGS, "train.steps=4")
    (run / "filler").write_bytes(bytes(shutil.disk_usage(run).free - 100_000))

    output = finish(run, *SETTINGS, "checkpoint.keep=1", exits=1)
    assert "Saving step 6 failed" in output
    assert "No space left" in output
    assert "Traceback" not in output
    assert saved_steps(run) == [2, 4]

    (run / "filler").unlink()
    finish(run, *SETTINGS)
    assert_same_run(run, unbroken)


def test_training_goes_on_while_a_checkpoint_is_written(unbroken, tmp_path):
    """The writer stalls for good, so every step after the first save is taken during it."""
    run = tmp_path / "run"
    with job(run, *SETTINGS, "checkpoint.every=6", prepare=partial(slow_writer, 600, rank=1)):
        wait_for(partial(has_begun_step, run, 13))
    assert saved_steps(run) == []


def test_a_slow_save_holds_the_state_of_its_own_step(unbroken, tmp_path):
    run = tmp_path / "run"
    finish(run, *SETTINGS, "checkpoint.every=10", prepare=delay_before_writing)
    assert_same_run(run, unbroken)
    for file in checkpoint_folder(run, 10).glob("rank-*"):
        assert file.read_bytes() == (checkpoint_folder(unbroken, 10) / file.name).read_bytes()


def delay_before_writing():
    write_pieces = writer.write_pieces
    writer.write_pieces = lambda *arguments: (time.sleep(1), write_pieces(*arguments))
