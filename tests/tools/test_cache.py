import json
import os
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from safetensors.torch import load_file, save_file

from moediff.cli.main import main
from moediff.data.cache.manifest import read_json
from moediff.data.cache.plan import Plan
from moediff.data.config import VaeConfig
from moediff.data.encoders.vae import load_vae
from moediff.errors import UserError
from moediff.tools.cache.output_folder import check_space
from tests.support.images import assert_same_samples, flip_byte, opened, png, read_all, save_images
from tests.support.ranks import Ranks, wait_for
from tests.support.runs import TINY, finish, logged_metrics, stored_tensors
from tests.support.vae import save_small_vae

SHAPE = (4, 8, 8)
IMAGES = 70  # Four shards of 16, and one of 6.


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds `vae`, `images`, and the `cache` that one undisturbed rank made of them."""
    home = tmp_path_factory.mktemp("cache")
    save_small_vae(home / "vae")
    save_images(home / "images", IMAGES)
    cache(home, home / "cache")
    return home


@pytest.fixture(scope="module")
def vae(home):
    return load_vae(VaeConfig(path=str(home / "vae")))[0]


def settings(home):
    return [
        "model.in_channels=4",
        f"vae.path={home / 'vae'}",
        "data.kind=folder",
        f"data.path={home}/images",
    ]


def on_a_rank(arguments, out, prepare):
    os.environ["XDG_CACHE_HOME"] = str(out.parent)
    if prepare:
        prepare()
    return main([*arguments, "--out", str(out)])


def start(home, out, *overrides, ranks=1, prepare=None, logs=None):
    arguments = ["cache", "output_dir=unused", "--config", str(TINY), *settings(home), *overrides]
    return Ranks(ranks, logs or out.parent, on_a_rank, arguments, out, prepare)


def cache(home, out, *overrides, exits=0, ranks=1, **options):
    with start(home, out, *overrides, ranks=ranks, **options) as started:
        output = started.expect(*[exits] * ranks)
    assert "Traceback" not in output
    return output


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("shard-*")}


def test_the_cache_holds_what_diffusers_makes_of_each_image_and_its_mirror_image(home, vae):
    source, module = opened("cache", home / "cache", SHAPE, vae), AutoencoderKL.from_pretrained(home / "vae")
    for mirrored in (False, True):
        images, labels = read_all(opened("folder", home / "images"), mirrored)
        with torch.no_grad():
            expected = module.encode(torch.from_numpy(images)).latent_dist
        means, found_labels, stds = read_all(source, mirrored)
        np.testing.assert_allclose([means, stds], [expected.mean, expected.std], rtol=0, atol=1e-5)
        assert np.array_equal(found_labels, labels)
    assert np.abs(means - read_all(source)[0][..., ::-1]).max() > 0.1

    plan = json.loads((home / "cache/manifest.json").read_text())["plan"]
    assert (plan["vae"]["path"], plan["vae"]["scaling"]) == (str(home / "vae"), 0.5)
    assert (plan["vae"]["fingerprint"], plan["bucket_sizes"]) == (vae.fingerprint(), [[16, 16]])


def stall_before_the_last_shards_appear():
    from moediff import files

    flush = files.flush_to_disk

    def stall(path):
        if path.name.endswith(("00003.safetensors", "00004.safetensors")):
            os.truncate(path, 1000)
            time.sleep(600)
        flush(path)

    files.flush_to_disk = stall


def test_after_sigkill_other_ranks_finish_the_same_cache(home, vae, tmp_path):
    out = tmp_path / "cache"
    with start(home, out, ranks=2, prepare=stall_before_the_last_shards_appear) as started:
        wait_for(lambda: any(out.glob(".*shard-00003*")) and len(inodes(out)) == 3)
        (tmp_path / "second").mkdir()
        assert "in use by another job" in cache(home, out, exits=2, logs=tmp_path / "second")
    assert [process.exitcode for process in started.processes] == [-signal.SIGKILL] * 2
    with pytest.raises(UserError, match="unfinished"):
        opened("cache", out, SHAPE, vae)
    kept = inodes(out)

    output = cache(home, out, "data.workers=1", ranks=3)

    assert "2 of 5 shards to write" in output
    assert kept.items() <= inodes(out).items()
    assert files(out) == files(home / "cache")


def test_repeating_the_command_rewrites_only_what_is_damaged(home, tmp_path):
    out = shutil.copytree(home / "cache", tmp_path / "cache")
    flip_byte(out / "shard-00000.safetensors", 5000)
    shutil.copy(out / "shard-00001.safetensors", out / "shard-00002.safetensors")
    os.truncate(out / "shard-00004.safetensors", 100)
    os.truncate(out / "manifest.json", 100)
    assert "3 of 5 shards to write" in cache(home, out)
    assert files(out) == files(home / "cache")
    assert "0 of 5 shards to write" in cache(home, out)
    assert files(out) == files(home / "cache")


def test_unreadable_images_count_over_all_ranks_and_can_be_fixed(home, vae, tmp_path):
    root, out = shutil.copytree(home / "images", tmp_path / "images"), tmp_path / "cache"
    spoilt = {1: root / "ant/001.png", 17: root / "ant/017.png"}  # One for each rank.
    for path in spoilt.values():
        path.write_text("")

    output = cache(home, out, f"data.path={root}", ranks=2, exits=2)
    assert all(f"{path}: it is empty" in output for path in spoilt.values())
    assert "2 unreadable of 70 files, and data.max_unreadable allows 1" in output
    assert not (out / "manifest.json").exists()

    spoilt[1].write_bytes(png(1))
    assert "1 unreadable file(s) were replaced" in cache(home, out, f"data.path={root}")
    assert json.loads((out / "manifest.json").read_text())["replaced"] == [17]

    spoilt[17].write_bytes(png(17))
    assert "1 of 5 shards to write" in cache(home, out, f"data.path={root}")
    assert files(out) == files(home / "cache")


def test_another_vae_size_or_data_set_leaves_a_cache_as_it_is(home, tmp_path):
    out = shutil.copytree(home / "cache", tmp_path / "cache")
    for override, message in [
        (f"vae.path={save_small_vae(tmp_path / 'vae', seed=1)}", "has other weights"),
        ("model.input_size=4", "holds latents of 4×8×8"),
        (f"data.path={save_images(tmp_path / 'fewer', 9)}", "other data (70 samples; data.path has 9)"),
        (
            f"data.path={save_images(tmp_path / 'same', IMAGES, 100)}",
            "other images with the same names",
        ),
    ]:
        assert message in cache(home, out, override, exits=2)
    assert files(out) == files(home / "cache")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.kind=cache", "no images"),
        ("data.kind=synthetic", "no images"),
        ("vae=null", "no vae section"),
    ],
)
def test_a_config_with_nothing_to_encode_is_refused(home, tmp_path, capsys, override, message):
    arguments = ["--config", str(TINY), "output_dir=unused", *settings(home), override]
    assert main(["cache", *arguments, "--out", str(tmp_path / "cache")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "cache").exists()


def test_a_folder_with_other_files_is_left_alone(home, tmp_path):
    (out := tmp_path / "mine").mkdir()
    (out / "manifest.json").write_text("{}")
    assert "is not empty" in cache(home, out, exits=2)
    assert {path.name: path.read_text() for path in out.iterdir()} == {"manifest.json": "{}"}


def test_a_disk_that_is_too_small_is_refused_before_the_work(home, tmp_path):
    assert read_json(home / "cache/plan.json", Plan).sample_bytes == 2 * 2 * 4 * np.prod(SHAPE)
    plan = read_json(home / "cache/plan.json", Plan).model_copy(update={"sample_bytes": 2**46})
    with pytest.raises(UserError, match=r"needs another 1048576\.00 GiB"):
        check_space(tmp_path, plan, [0])


def test_a_vae_that_overflows_makes_no_cache(home, tmp_path):
    path = shutil.copytree(home / "vae", tmp_path / "vae") / "diffusion_pytorch_model.safetensors"
    save_file({name: tensor * 1e30 for name, tensor in load_file(path).items()}, path)
    assert "not finite" in cache(home, tmp_path / "cache", f"vae.path={path.parent}", exits=2)
    assert not inodes(tmp_path / "cache")


def test_an_npz_cache_is_repacked(home, vae, tmp_path):
    for number, moments in enumerate(np.random.default_rng(0).standard_normal((3, 2, 8, 8, 8), np.float32)):
        (folder := tmp_path / "npz" / str(number)).mkdir(parents=True)
        np.savez_compressed(folder / "a.latent.npz", latent=moments[0], latent_flip=moments[1])
    cache(home, tmp_path / "cache", "data.kind=npz", f"data.path={tmp_path / 'npz'}")
    assert_same_samples(*(opened(kind, tmp_path / kind, SHAPE, vae) for kind in ("cache", "npz")))


def test_training_on_the_cache_equals_encoding_on_the_fly_also_after_a_resume(home, tmp_path):
    shared = *settings(home), "data.flip=true", "optimizer.name=sgd"
    cached = *shared, "data.kind=cache", f"data.path={home / 'cache'}"
    finish(tmp_path / "online", *shared, ranks=1)
    finish(tmp_path / "cached", *cached, "train.steps=1", ranks=1)
    finish(tmp_path / "cached", *cached, "data.workers=1", ranks=1)

    runs = tmp_path / "cached", tmp_path / "online"
    torch.testing.assert_close(*map(stored_tensors, runs), rtol=1e-5, atol=1e-6)
    cached_losses, online_losses = ([line["loss"] for line in logged_metrics(run)] for run in runs)
    assert cached_losses == pytest.approx(online_losses, rel=1e-6)
