import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from moediff.data.config import VaeConfig
from moediff.data.encoders.vae import load_vae
from moediff.errors import UserError
from tests.support.images import flip_byte, opened, read_all
from tests.support.vae import save_small_vae

# Made by `moediff cache` from 18 images. Later releases must open it, so it is never made again.
VERSION_1 = Path(__file__).with_name("version-1")
SHAPE = (4, 2, 2)


def stored_vae(**settings):
    return load_vae(VaeConfig(path=str(VERSION_1 / "vae"), **settings))[0]


@pytest.fixture
def cache(tmp_path):
    return shutil.copytree(VERSION_1 / "cache", tmp_path / "cache")


def test_a_version_1_cache_still_opens():
    source, expected = (
        opened("cache", VERSION_1 / "cache", SHAPE, stored_vae()),
        np.load(VERSION_1 / "read.npz"),
    )
    assert (source.class_names, source.fingerprint) == (["ant", "bee", "ëmu"], expected["fingerprint"])
    for side, mirrored in [("plain", False), ("mirrored", True)]:
        means, labels, stds = read_all(source, mirrored)
        assert labels.tolist() == [0] * 6 + [1] * 6 + [2] * 6
        np.testing.assert_allclose([means, stds], expected[side], rtol=0, atol=1e-5)


def test_a_mismatch_is_refused_with_the_cure(cache, tmp_path):
    other = load_vae(VaeConfig(path=str(save_small_vae(tmp_path / "other", seed=1))))[0]
    shifted = stored_vae()
    shifted.shift = 0.1
    for shape, vae, message in [
        (SHAPE, None, "no vae section"),
        (SHAPE, other, r"made with the VAE vae \(fingerprint \w+\).*other weights"),
        (SHAPE, stored_vae(scaling=0.25), r"scaling of 0\.5, not 0\.25\. Set vae\.scaling=0\.5"),
        (SHAPE, shifted, r"shift_factor of 0\.0, not 0\.1"),
        ((4, 8, 8), stored_vae(), r"4×2×2 from images of 4 pixels.*4×8×8\. Set model\.input_size=2"),
    ]:
        with pytest.raises(UserError, match=message):
            opened("cache", cache, shape, vae)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("manifest.json", os.remove, "is unfinished.*Repeat"),
        ("manifest.json", lambda path: os.truncate(path, 100), "manifest.json is cut short"),
        ("manifest.json", lambda path: edit(path, replaced=[1]), "manifest.json does not match"),
        ("manifest.json", lambda path: edit(path, format_version=3), "cache format 3.*Upgrade"),
        ("index.safetensors", os.remove, "index.safetensors is missing"),
        ("index.safetensors", lambda path: flip_byte(path, -1), "index.safetensors does not match"),
        ("shard-00001.safetensors", os.remove, "shard-00001.safetensors is missing"),
        ("shard-00001.safetensors", lambda path: os.truncate(path, 400), "00001.safetensors has 400 bytes"),
        (".", lambda path: shutil.rmtree(path) or path.mkdir(), "is not a cache"),
        (".", shutil.rmtree, "does not exist.*moediff cache"),
    ],
)
def test_an_unfinished_or_damaged_cache_is_refused_at_the_start(cache, name, spoil, message):
    spoil(cache / name)
    with pytest.raises(UserError, match=message):
        opened("cache", cache, SHAPE, stored_vae())


@pytest.mark.parametrize("spoil", [lambda path: flip_byte(path, 1000), lambda path: os.truncate(path, 1000)])
def test_a_changed_latent_is_never_delivered(cache, spoil):
    source = opened("cache", cache, SHAPE, stored_vae())
    spoil(cache / "shard-00000.safetensors")
    with pytest.raises(UserError, match=r"shard-00000\.safetensors does not match its checksum at sample 2"):
        [read_all(source, mirrored) for mirrored in (False, True)]
