"""Every command holds its folder, destroys nothing that it did not write, and clears up after a kill."""

import json
import os
import resource
import shlex
import shutil
import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest
from PIL import Image

from moediff import output_folders
from moediff.cli.main import main
from moediff.files import replacing
from moediff.tools.sampling import command as sampling
from tests.support.images import flip_byte, save_images
from tests.support.ranks import Ranks, wait_for
from tests.support.runs import FAMILIES, TINY, logged_metrics, saved_steps
from tests.support.vae import save_small_vae

TRAIN = ["train", "--config", TINY, "model.depth=2", "checkpoint.every=1", "log.preview_every=3"]


def moediff(folder, *arguments, exits=0, function=main, ranks=1):
    with Ranks(ranks, folder, function, list(map(str, arguments))) as started:
        output = started.expect(*[exits] * ranks)
    assert "Traceback" not in output
    return output


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("folders")
    moediff(home, *TRAIN, f"output_dir={home / 'run'}")
    save_images(home / "images", 3)
    save_small_vae(home / "vae")
    return home


@pytest.fixture
def run(home, tmp_path):
    return shutil.copytree(home / "run", tmp_path / "run")


def command(name, home, out):
    images = "data.kind=folder", f"data.path={home / 'images'}", f"vae.path={home / 'vae'}"
    return {
        "train": [*TRAIN, "train.steps=1", f"output_dir={out}"],
        "cache": ["cache", "--config", "digits", *images, "model.in_channels=4", "--out", out],
        "sample": ["sample", home / "run", "--num", 1, "--out", out],
        "sweep": ["sample", home / "run", "--num", 1, "--checkpoints", 1, 2, "--out", out],
        "export": ["export", home / "run", "--out", out],
        "bench": ["bench", "experts", "--tokens", 256, "--width", 16, "--rounds", 3, "--out", out],
    }[name]


def hold(folder, ready):
    with output_folders.locking(folder, "--out"):
        ready.touch()
        time.sleep(120)


@pytest.mark.parametrize(
    "name", ["train", "cache", "sample", "sweep", "export", pytest.param("bench", marks=pytest.mark.thorough)]
)
def test_a_folder_in_use_is_refused_and_a_killed_jobs_is_not(home, tmp_path, name):
    out, link = tmp_path / "disk/out", tmp_path / "link"
    link.symlink_to(out)
    (tmp_path / "first").mkdir()
    with Ranks(1, tmp_path / "first", hold, link, tmp_path / "ready"):
        wait_for((tmp_path / "ready").exists)
        assert "is in use by another job (process " in moediff(tmp_path, *command(name, home, out), exits=2)
        assert [each.name for each in out.iterdir()] == [".lock"]
    (out / "lost+found").mkdir()
    inode = out.stat().st_ino

    moediff(tmp_path, *command(name, home, link))

    assert link.is_symlink()
    assert out.stat().st_ino == inode  # It may be a volume, or someone's working folder.
    files = [each for each in out.rglob("*") if each.is_file()]
    assert files
    assert not list(out.rglob(".*"))
    assert {each.stat().st_mode for each in files} == {(tmp_path / "ready").stat().st_mode}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("train", "status"),
        ("cache", "plan.json"),
        ("sample", "grid.png"),
        ("sample", "settings.json"),
        ("sweep", "step-00000001-guidance-2/grid.png"),
        ("export", "notes.txt"),
        ("export", "README.md"),
        ("bench", "experts.json"),
        ("bench", "experts.png"),
    ],
)
def test_a_users_file_is_never_replaced(home, tmp_path, name, file):
    (own := tmp_path / "out" / file).parent.mkdir(parents=True)
    own.write_text('{"mine": 1}')
    assert own.name in moediff(tmp_path, *command(name, home, tmp_path / "out"), exits=2)
    assert own.read_text() == '{"mine": 1}'


def test_two_writers_with_one_process_id_have_their_own_drafts(tmp_path):
    with replacing(tmp_path / "shared") as first, replacing(tmp_path / "shared") as second:
        first.write_text("first")
        second.write_text("second")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"shared": "first"}


def test_only_a_commands_own_drafts_are_removed(home, tmp_path):
    ours, theirs = [".12.samples.npz", "images/.12.img000000_class0.png"], [".2024.notes", ".1.old.grid.png"]
    (tmp_path / "out/images").mkdir(parents=True)
    for name in *ours, *theirs:
        (tmp_path / "out" / name).touch()
    moediff(tmp_path, *command("sample", home, tmp_path / "out"))
    assert {each.name for each in (tmp_path / "out").rglob(".*")} == set(theirs)


def killed_before_the_end(arguments):
    with patch.object(output_folders, "finish_files", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
        return main(arguments)


def on_a_full_disk(arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**13, 2**13))
    return main(arguments)


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_appears_whole_or_not_at_all(home, tmp_path, exists):
    out = tmp_path / "exports/model"
    (out if exists else out.parent).mkdir(parents=True)
    arguments = command("export", home, out)

    assert "Cannot write" in moediff(tmp_path, *arguments, function=on_a_full_disk, exits=2)
    assert list(out.parent.rglob("*")) == [out] * exists
    moediff(tmp_path, *arguments, function=killed_before_the_end, exits=-signal.SIGKILL)
    assert not (out / "model_index.json").exists()
    moediff(tmp_path, *arguments)

    assert (out / "model_index.json").exists()
    assert not list(out.parent.rglob(".*"))


def test_an_export_into_the_working_folder(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(home / "run"), "--out", "."]) == 0
    assert Path("model_index.json").exists()


def test_a_restart_keeps_the_metrics_and_previews_of_before(run, tmp_path):
    before = logged_metrics(run)
    with Image.open(run / "previews/step-00000003.png") as preview:
        assert preview.info["weights"] == "EMA"
    shutil.rmtree(run / "checkpoints")
    output = moediff(tmp_path, *TRAIN, f"output_dir={run}", "train.steps=1", "sample.weights=live")

    assert "step-00000001.png (live weights)" in "".join(output.split("\n"))
    assert (len(logged_metrics(run)), logged_metrics(run / "set-aside/1")) == (1, before)
    assert (run / "set-aside/1/previews/step-00000003.png").exists()


def test_metrics_past_the_newest_checkpoint_are_kept(run, tmp_path):
    shutil.rmtree(run / "checkpoints/step-00000003")
    last = (run / "metrics.jsonl").read_text().splitlines()[-1]
    moediff(tmp_path, *TRAIN, f"output_dir={run}", "optimizer.lr=0.1")
    assert (run / "metrics-discarded.jsonl").read_text() == f"{last}\n"


def test_pruning_spares_links_and_users_files_and_a_rollback_keeps_links_whole(run, tmp_path):
    for step in 1, 3:
        (run / f"checkpoints/step-0000000{step}").rename(tmp_path / f"archived-{step}")
        (run / f"checkpoints/step-0000000{step}").symlink_to(f"../../archived-{step}")
    (run / "checkpoints/step-00000000.partial").symlink_to(tmp_path / "archived-1")
    (run / "checkpoints/step-00000002/notes.txt").write_text("The best so far.")

    output = moediff(tmp_path, *TRAIN, f"output_dir={run}", "train.steps=6", "checkpoint.keep=1")
    assert saved_steps(run) == [1, 2, 3, 6]
    assert "holds notes.txt" in output
    moediff(tmp_path, *TRAIN, f"output_dir={run}", "checkpoint.resume_step=00000001")
    assert (run / "set-aside/1/checkpoints/step-00000003/manifest.json").exists()
    assert (tmp_path / "archived-1/manifest.json").exists()


def test_a_base_is_not_pruned_and_its_adapter_resumes_on_it(run, tmp_path):
    lora = ["train", "--config", TINY.with_name("tiny_lora.yaml"), f"base.path={run}"]
    lora.append(f"output_dir={tmp_path / 'lora'}")
    moediff(tmp_path, *lora, "train.steps=1")
    moediff(tmp_path, *TRAIN, f"output_dir={run}", "train.steps=6", "checkpoint.keep=1")
    assert saved_steps(run) == [3, 6]

    moediff(tmp_path, *lora, "train.steps=2")
    assert saved_steps(tmp_path / "lora")[-1] == 2
    assert main(["export", str(tmp_path / "lora"), "--out", str(tmp_path / "merged")]) == 0


def test_a_sweep_goes_on_past_pruned_and_damaged_checkpoints(run, tmp_path, monkeypatch, capsys):
    def list_then_prune(request, real=sampling.find_sources):
        found = real(request)
        shutil.rmtree(found[0][0])
        return found

    monkeypatch.setattr(sampling, "find_sources", list_then_prune)
    sweep = ["sample", str(run), "--num", "1", "--checkpoints", "all", "--out"]
    (run / "checkpoints/step-00000002/manifest.json").write_text("{")

    assert main([*sweep, str(tmp_path / "samples")]) == 2
    output = " ".join("".join(capsys.readouterr()).split())
    assert "step-00000001 has been pruned meanwhile" in output
    assert "step-00000002 is damaged" in output
    assert [each.parent.name for each in tmp_path.glob("samples/*/samples.npz")] == [
        "step-00000003-guidance-2"
    ]


def test_the_older_checkpoint_that_is_named_is_really_whole(run, tmp_path, capsys):
    os.truncate(run / "checkpoints/step-00000003/rank-00000.safetensors", 1000)
    flip_byte(run / "checkpoints/step-00000002/rank-00000.safetensors", -1)
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == 2
    (named,) = shlex.split(capsys.readouterr().err.rpartition("in place of the run: ")[2])
    assert main(["export", named, "--out", str(tmp_path / "export")]) == 0
    assert json.loads((tmp_path / "export/model_index.json").read_text())["step"] == 1


def three_runs(arguments):
    *arguments, folder = arguments
    ranks, statuses = int(os.environ["WORLD_SIZE"]), []
    for name in "first", "second", "second":
        steps = f"train.steps={2 + (len(statuses) == 2)}"
        statuses.append(
            main([*arguments, steps, f"parallel.expert_parallel={ranks}", f"output_dir={folder}/{name}"])
        )
    return max(statuses)


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_process_trains_one_run_after_another_at_stage_3(tmp_path, ranks):
    experts = f"model.moe={FAMILIES['diffmoe']}", "train.routing_group_size=16"
    moediff(tmp_path, *TRAIN, *experts, tmp_path, function=three_runs, ranks=ranks)
    assert logged_metrics(tmp_path / "second")[:2] == logged_metrics(tmp_path / "first")
    assert saved_steps(tmp_path / "second")[-1] == 3
