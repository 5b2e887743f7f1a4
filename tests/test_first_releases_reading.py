"""What the first release began, with its own code, goes on with the data and the values as it read them."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from PIL.PngImagePlugin import PngInfo

from moediff.cli.main import main
from tests.support.commands import succeed
from tests.support.images import random_image, save_images
from tests.support.ranks import Ranks
from tests.support.release import IN_FORKS, unpack_release
from tests.support.runs import TINY, logged_metrics
from tests.support.text import TINY_PIXART, save_captioned_folder, save_tiny_pixart
from tests.support.vae import LATENT_STATISTICS, save_small_vae

pytestmark = pytest.mark.thorough

SHARED = "train.steps=4 checkpoint.every=2 log.every=1 log.preview_every=0 train.global_batch_size=8"
DIT = f"--config {TINY} model.depth=2 model.in_channels=4 model.kernel=reference vae.path=vae {SHARED}"
PIXART = f"--config {TINY_PIXART} init_from=pixart {SHARED}"
IMAGES = "data.kind=folder data.path=images data.max_unreadable=0.5"
RUNS = {
    "images": f"{DIT} {IMAGES} seed=042",
    "cache": f"{DIT} data.kind=cache data.path=latents",
    "list": f"{PIXART} data.kind=metadata data.path=captioned",
    "features": f"{PIXART} data.kind=captioned_cache data.path=features",
    "edm2": f"{DIT} data.kind=folder data.path=edm2",
    "kohya": f"{PIXART} data.kind=captioned_folder data.path=kohya data.parts=[3_fox,1_owl]",
    "diffmoe": f"--config diffmoe.yaml model.kernel=reference {SHARED}",
}
SAYS = {
    "images": [
        "read seed as 34",
        "a new run would read 42",
        "did not read, and data.reading is 1",
        "data.reading is 1, and a new run may read it",
        "latents_mean is not applied",
    ],
    "cache": ["latents_mean is not applied"],
    "list": ["would read its quotes differently"],
    "features": [],
    "edm2": ["dataset.json", "are in a subfolder, which is not read"],
    "kohya": ["have no .txt file", "are not directly in"],
    "diffmoe": ["read data.kind as folder"],
}
DIFFMOE = {
    "basic": {
        "data_path": "plain",
        "vae_path": "vae",
        "dataset_config": {"target": "dataset.dataset_cache.CachedFolder", "params": {"root": "npz"}},
    },
    "model": {
        "target": "models.models_DiT.DiT",
        "params": {"input_size": 8, "num_classes": 3, "depth": 2, "hidden_size": 16, "num_heads": 2},
    },
}
COMMANDS = [
    f"cache {DIT} {IMAGES} output_dir=unused --out latents",
    f"cache {RUNS['list']} output_dir=unused --out features",
    *(f"train {arguments} output_dir=runs/{name}" for name, arguments in RUNS.items()),
    "export runs/images --out pipeline",
    "export runs/images --format model --out model",
    "sample runs/images --num 2 --out samples",
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    release, home = unpack_release(tmp_path_factory.mktemp("release")), tmp_path_factory.mktemp("home")
    save_small_vae(home / "vae", **LATENT_STATISTICS)
    save_tiny_pixart(home / "pixart")
    save_images(home / "plain", 6)
    save_images(home / "images", 6)
    random_image(7).save(home / "images/ant/later.jfif")
    (workflow := PngInfo()).add_text("workflow", "x" * 2**21, zip=True)
    random_image(8).save(home / "images/bee/long.png", pnginfo=workflow)
    save_images(home / "captioned", 3)
    rows = ["file_name\ttext", 'ant/000.png\t"cut short', "bee/001.png\tsnow", 'ëmu/002.png\tof 40"']
    (home / "captioned/metadata.csv").write_text("\n".join(rows), encoding="utf-8")
    save_images(home / "edm2", 6)
    save_images(home / "edm2/ant/more", 3)
    labels = [[file.relative_to(home / "edm2").as_posix(), 0] for file in (home / "edm2").rglob("*.png")]
    (home / "edm2/dataset.json").write_text(json.dumps({"labels": labels}))
    for seed, folder in enumerate(["3_fox", "3_fox/more", "1_owl"]):
        save_captioned_folder(home / "kohya" / folder, 3, seed=seed)
    (home / "kohya/3_fox/0.txt").rename(home / "kohya/3_fox/0.caption")
    (home / "diffmoe.yaml").write_text(json.dumps(DIFFMOE))
    succeed(sys.executable, "-c", IN_FORKS, *COMMANDS, cwd=home, PYTHONPATH=release)
    return home


def in_folder(folder, command):
    os.chdir(folder)
    return main(command.split())


def today(home, command):
    with Ranks(1, home, in_folder, home, command) as ranks:
        return " ".join(ranks.expect(0).split())


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_twice_to_the_releases_own_losses_and_says_what_differs(home, name):
    run = shutil.copytree(home / "runs" / name, home / "resumed" / name)
    shutil.rmtree(run / "checkpoints/step-00000004")
    today(home, f"train {RUNS[name]} output_dir={run} train.steps=3")
    output = today(home, f"train {RUNS[name]} output_dir={run} train.steps=004")

    released = logged_metrics(home / "runs" / name)
    assert logged_metrics(run) == [pytest.approx(row, rel=1e-4) for row in released]
    for words in SAYS[name]:
        assert words in output
        assert words in (run / "train.log").read_text()


def test_a_new_run_reads_by_todays_rules_but_keeps_an_old_caches_scaling(home):
    output = today(home, f"train {RUNS['images']} output_dir=new")
    assert "8 samples" in output
    assert "seed: 42" in (home / "new/config.yaml").read_text()
    assert "not applied" not in output

    today(home, f"train {RUNS['cache']} output_dir=new-on-cache")
    released = logged_metrics(home / "runs/cache")
    assert logged_metrics(home / "new-on-cache") == [pytest.approx(row, rel=1e-4) for row in released]


def test_a_number_that_is_newly_typed_means_what_it_does_today(home):
    run = shutil.copytree(home / "runs/cache", home / "longer")
    today(home, f"train {RUNS['cache']} output_dir={run} train.steps=010")
    assert logged_metrics(run)[-1]["step"] == 10


def test_an_unfinished_cache_is_finished_on_the_same_files(home):
    cache = shutil.copytree(home / "latents", home / "unfinished")
    for name in "manifest.json", "shard-00000.safetensors":
        (cache / name).unlink()
    assert "data.reading is 1" in today(home, COMMANDS[0].replace("--out latents", f"--out {cache}"))
    assert (cache / "shard-00000.safetensors").read_bytes() == (
        home / "latents/shard-00000.safetensors"
    ).read_bytes()


def test_an_unfinished_captioned_cache_keeps_its_shards_and_its_run_resumes(home):
    cache = shutil.copytree(home / "features", home / "unfinished-features")
    (cache / "manifest.json").unlink()
    assert "0 of 1 shards to write" in today(home, COMMANDS[1].replace("--out features", f"--out {cache}"))
    assert json.loads((cache / "manifest.json").read_text())["format_version"] == 2

    run = shutil.copytree(home / "runs/features", home / "on-converted")
    shutil.rmtree(run / "checkpoints/step-00000004")
    assert "Resuming" in today(home, f"train {RUNS['features']} output_dir={run} data.path={cache}")
    released = logged_metrics(home / "runs/features")
    assert logged_metrics(run) == [pytest.approx(row, rel=1e-4) for row in released]


@pytest.mark.parametrize("source", ["runs/images", "pipeline", "model"])
def test_stored_models_keep_their_scaling(home, source):
    today(home, f"sample {source} --num 2 --out again/{source}")
    now, then = (np.load(home / folder / "samples.npz")["arr_0"] for folder in (f"again/{source}", "samples"))
    assert np.abs(now.astype(int) - then).max() <= 1
