"""`moediff cache --images`, and the clean images that representation alignment takes from any data."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from moediff.cli.main import main
from moediff.data.cache.manifest import read_manifest
from moediff.data.stream import ExampleStream, micro_batches
from moediff.errors import UserError
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.images import flip_byte, random_image, save_images
from tests.support.ranks import Ranks
from tests.support.runs import TINY, tiny_config
from tests.support.text import TINY_PIXART, pixart_recipe, save_captioned_folder, save_tiny_pixart
from tests.support.vae import save_small_vae

WHY = "The teacher needs the images"
IMAGES = 20  # Two shards.


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds `vae`, `images` of which one is unreadable, their `cache`, and one of `latents` alone."""
    home = tmp_path_factory.mktemp("images")
    save_small_vae(home / "vae")
    (save_images(home / "images", IMAGES) / "bee/008.png").write_text("")
    assert main(command(home, home / "cache", "--images")) == 0
    assert main(command(home, home / "latents")) == 0
    return home


def settings(home):
    data = "data.kind=folder", f"data.path={home / 'images'}", "data.flip=true"
    return ["model.in_channels=4", f"vae.path={home / 'vae'}", *data]


def command(home, out, *more):
    return ["cache", "--config", str(TINY), "--out", str(out), "output_dir=unused", *settings(home), *more]


def cached(folder):
    return ["data.kind=cache", f"data.path={folder}"]


def recipe(home, *overrides):
    return DenoisingRecipe.from_config(tiny_config("unused", "dense", *settings(home), *overrides))


def batches(recipe, count=10, workers=0):
    stream = ExampleStream(recipe.examples, 0)
    loader = micro_batches(stream, first=0, size=4, stride=4, workers=workers, pin_memory=False)
    found = [next(loader) for _ in range(count)]
    loader.close()
    return found


def assert_same_images(online, stored):
    """Returns the batches of the cache."""
    for one in online, stored:
        one.data.require_images(WHY)
    found = batches(stored, workers=1)
    for expected, batch in zip(batches(online), found, strict=True):
        images = stored.data.clean_images(batch)
        torch.testing.assert_close(images, expected["data"], rtol=0, atol=0)
        assert online.data.clean_images(expected) is expected["data"]
        torch.testing.assert_close(stored.data.vae.moments(images)[0], batch["data"], rtol=0, atol=1e-5)
    return found


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_each_latent_comes_with_its_own_image_also_when_mirrored_or_replaced(home):
    assert read_manifest(home / "cache").replaced == [8]
    assert_same_images(recipe(home), recipe(home, *cached(home / "cache")))


def test_labelled_images_are_stored_with_buckets(home, tmp_path):
    images = save_images(tmp_path / "images", IMAGES)
    for number, path in enumerate(sorted(images.glob("*/*"))):
        random_image(number, [(16, 16), (20, 40), (40, 20)][number % 3]).save(path)
    data = f"data.path={images}", "data.buckets=true", "train.global_batch_size=4"
    data += ("train.routing_group_size=4",)
    assert main(command(home, tmp_path / "cache", *data, "--images")) == 0
    found = assert_same_images(recipe(home, *data), recipe(home, *data, *cached(tmp_path / "cache")))
    assert len({batch["data"].shape for batch in found}) == 3


def test_captioned_images_are_stored_with_buckets(tmp_path):
    images = save_captioned_folder(tmp_path / "images", IMAGES, [(16, 16), (20, 40)])
    data = f"init_from={save_tiny_pixart(tmp_path / 'base')}", f"data.path={images}", "data.flip=true"
    out = tmp_path / "cache"
    assert main(["cache", "--config", str(TINY_PIXART), "--out", str(out), "--images", *data]) == 0
    found = assert_same_images(pixart_recipe(*data), pixart_recipe(*data, *cached(out)))
    assert len({batch["data"].shape for batch in found}) == 2


def test_images_change_no_example_and_are_read_only_on_request(home, tmp_path):
    plain, asking = recipe(home, *cached(home / "latents")), recipe(home, *cached(home / "cache"))
    asking.data.require_images(WHY)
    assert asking.data.fingerprint == plain.data.fingerprint
    expected = batches(plain)
    found = [{name: batch[name] for name in expected[0]} for batch in batches(asking)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

    out = shutil.copytree(home / "cache", tmp_path / "cache")
    flip_byte(out / "shard-00001.safetensors", read_manifest(out).shards[1].images_offset + 3 * 16 * 16)
    spoilt = recipe(home, *cached(out))
    torch.testing.assert_close(batches(spoilt), expected, rtol=0, atol=0)
    spoilt.data.require_images(WHY)
    with pytest.raises(UserError, match=r"shard-00001\.safetensors does not match its checksum at sample 17"):
        batches(spoilt)

    assert main(command(home, out, "--images")) == 0
    assert files(out) == files(home / "cache")


@pytest.mark.thorough
def test_two_ranks_write_the_same_cache(home, tmp_path):
    with Ranks(2, tmp_path, main, command(home, tmp_path / "cache", "--images", "data.workers=1")) as ranks:
        ranks.expect(0, 0)
    assert files(tmp_path / "cache") == files(home / "cache")


def test_the_disk_estimate_counts_the_images(home):
    shard = load_file(home / "cache/shard-00000.safetensors")
    assert (shard["images"].shape, shard["images"].dtype) == ((16, 3, 16, 16), np.uint8)
    stored = shard["images"][0].nbytes + shard["moments"][0].nbytes
    assert read_manifest(home / "cache").plan.sample_bytes == stored


def test_latents_without_images_are_refused_with_the_cure(home, tmp_path, capsys):
    (tmp_path / "npz/ant").mkdir(parents=True)
    moments = np.zeros((8, 8, 8), np.float32)
    np.savez(tmp_path / "npz/ant/0.npz", latent=moments, latent_flip=moments)
    npz = ["data.kind=npz", f"data.path={tmp_path / 'npz'}"]
    for data in npz, cached(home / "latents"):
        with pytest.raises(UserError, match=rf"^{WHY}, but .* only latents.\n.*moediff cache --images"):
            recipe(home, *data).data.require_images(WHY)

    for arguments, message in [
        (command(home, tmp_path / "new", *npz, "--images"), "gives only latents"),
        (command(home, home / "latents", "--images"), "was begun without --images"),
        (command(home, home / "cache"), "was begun with --images"),
    ]:
        assert main(arguments) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(("channels", "shape"), [(4, (4, 3, 64, 64)), (1, (4, 1, 8, 8))])
def test_synthetic_data_have_images_of_the_right_size(channels, shape):
    timing = DenoisingRecipe.from_config(
        tiny_config("unused", "dense", "data.kind=synthetic", f"model.in_channels={channels}")
    )
    timing.data.require_images(WHY)
    images = timing.data.clean_images(batches(timing, 1)[0])
    assert (images.shape, images.dtype) == (shape, torch.float32)
    assert -1 <= images.min() < -0.9 < 0.9 < images.max() <= 1
