import os
import pty
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image

from moediff import load_model
from moediff.cli.main import main
from tests.support.commands import BIN, on_two_ranks, run, succeed
from tests.support.ranks import Ranks
from tests.support.runs import logged_metrics, stored_tensors

QUICK = [
    "train.steps=4",
    "train.global_batch_size=8",
    "log.every=1",
    "checkpoint.every=1",
    "log.preview_every=0",
]


def command(output_dir, *overrides):
    return ["train", "--config", "digits", *QUICK, f"output_dir={output_dir}", *overrides]


def forked(folder, arguments, ranks=1, exits=0):
    with Ranks(ranks, folder, main, list(map(str, arguments))) as started:
        return started.expect(*[exits] * ranks)


def snapshot(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name not in ("train.log", ".lock")
    }


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run of one rank on class folders of images in many sizes."""
    folder = tmp_path_factory.mktemp("train")
    random = np.random.default_rng(0)
    for index in range(9):
        (directory := folder / "images" / f"class {index % 3}").mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(5 + 9 * index, 20, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.jpg")
    data = "data.kind=folder", f"data.path={folder / 'images'}"
    forked(folder, command(folder / "run", *data, "data.workers=1"))
    return folder / "run", data


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "Did you mean train.steps?"),
        ("optimizer.lr=fast", "optimizer.lr should be a valid number"),
        ("parallel.expert_parallel=5", "Values that work: 1."),
        ("train.micro_batch_size=3", "Values that work: 8."),
        ("parallel.deepspeed_config=missing.json", "There is no file missing.json"),
        ("data={kind: folder, path: nowhere}", "data.path is nowhere, which does not exist"),
        ("model.num_classes=7", "the data have 10 classes"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(tmp_path, capsys, override, message):
    assert main(command(tmp_path / "run", override)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.thorough
def test_under_the_launcher_a_mistake_is_reported_once(tmp_path):
    result = run(*on_two_ranks(*command(tmp_path, "train.global_batch_size=7")[1:]))
    assert result.returncode == 2
    assert result.stderr.count("multiples of 14, such as 14 or 28") == 1
    assert "Traceback" not in result.stderr


def test_sampling_needs_a_run(tmp_path, capsys):
    assert main(["sample", str(tmp_path), "--out", str(tmp_path / "out"), "--num", "1"]) == 2
    assert "neither a checkpoint nor a run" in capsys.readouterr().err


def test_the_class_count_comes_from_the_folders_and_old_checkpoints_go(finished):
    folder, _ = finished
    assert load_model(folder).config.num_classes == 3
    assert sorted(path.name for path in folder.glob("checkpoints/*")) == [
        f"step-0000000{step}" for step in (2, 3, 4)
    ]


def test_repeating_a_finished_run_changes_nothing(finished):
    folder, _ = finished
    before = snapshot(folder / "checkpoints"), logged_metrics(folder)
    assert "Raise train.steps" in forked(folder.parent, ["train", "--config", folder / "config.yaml"])
    assert (snapshot(folder / "checkpoints"), logged_metrics(folder)) == before


def test_after_a_crash_two_ranks_finish_what_one_began(finished, tmp_path):
    folder, data = finished
    crashed = shutil.copytree(folder, tmp_path / "run")
    (crashed / "checkpoints/step-00000004").rename(crashed / "checkpoints/step-00000004.partial")
    with (crashed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')

    forked(tmp_path, command(crashed, *data, "parallel.expert_parallel=2"), ranks=2)

    assert logged_metrics(crashed) == [pytest.approx(row, rel=1e-4) for row in logged_metrics(folder)]
    torch.testing.assert_close(stored_tensors(crashed), stored_tensors(folder), rtol=1e-4, atol=1e-5)


def test_another_run_cannot_take_over_the_folder(finished):
    folder, _ = finished
    before = snapshot(folder)
    output = forked(folder.parent, command(folder, "seed=1", "model.depth=2", "train.steps=9"), exits=2)

    for cause in ("seed was 0 and is now 1", "model.depth was 4 and is now 2", "the data differ"):
        assert cause in output
    assert snapshot(folder) == before


@pytest.mark.thorough
def test_without_a_compiler_it_trains_and_says_so_once(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/which").symlink_to(shutil.which("which"))
    no_compiler = {"PATH": tmp_path / "bin", "CXX": "", "TORCH_EXTENSIONS_DIR": tmp_path / "cache"}

    output = succeed(BIN / "moediff", *command(tmp_path / "run"), **no_compiler)
    refusal = run(BIN / "moediff", *command(tmp_path / "other", "model.kernel=fused_cpu"), **no_compiler)

    assert output.count("no C++ compiler") == 1
    assert "backend grouped_mm" in output
    assert len(logged_metrics(tmp_path / "run")) == 4
    assert refusal.returncode == 2
    assert "fused_cpu is not available" in refusal.stderr


def test_a_terminal_shows_a_progress_bar_on_synthetic_latents(tmp_path):
    arguments = command(tmp_path, "data.kind=synthetic", "model.in_channels=4", "log.preview_every=4")
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        ["timeout", "200", BIN / "moediff", *arguments], stdout=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Reading a terminal whose other end has closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)

    assert process.returncode == 0
    assert all(word in shown.decode() for word in ("━", "4/4", "loss", "images/s", "left"))
    assert (tmp_path / "previews/step-00000004.png").exists()
