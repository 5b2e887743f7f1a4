import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from moediff.cli.main import main
from moediff.data.cache.manifest import read_json
from moediff.data.cache.plan import Plan
from moediff.data.cache.shards import read_shard
from moediff.data.config import DataConfig
from moediff.data.source import ModelInput, View, open_source
from moediff.data.stream import ExampleStream
from moediff.errors import UserError
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from moediff.tools.cache.command import data_to_cache
from moediff.tools.cache.writer import CacheWriter
from tests.support.images import flip_byte
from tests.support.ranks import Ranks
from tests.support.text import (
    TINY_PIXART,
    pixart_recipe,
    save_captioned_folder,
    save_run,
    save_tiny_pixart,
    save_tiny_sdxl,
    watch_encoders,
)

VERSION_1 = Path(__file__).with_name("captioned-cache-version-1")
CAPTIONS = ('"a"/../b', "🦊", "", "far too long a caption")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds `base`, 40 `images` in two folders with the same names, and the `cache` that two ranks made."""
    home = tmp_path_factory.mktemp("captioned")
    save_tiny_pixart(home / "base", use_additional_conditions=True)
    for seed, name in enumerate("ab"):
        save_captioned_folder(home / "images" / name, 20, [(16, 16), (20, 40), (9, 9)], CAPTIONS, seed)
    with Ranks(2, home, main, command(home, home / "cache", "data.workers=1")) as ranks:
        assert "3 of 3 shards to write" in ranks.expect(0, 0)
    return home


def settings(home):
    return [f"init_from={home}/base", f"data.path={home}/images", "data.parts=[a, b]"]


def cached(folder):
    return ["data.kind=captioned_cache", f"data.path={folder}"]


def command(home, out, *overrides):
    return ["cache", "--config", str(TINY_PIXART), "--out", str(out), *settings(home), *overrides]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def assert_same_batches(online, stored, batches):
    for first in range(0, 4 * batches, 4):
        seen = []
        for recipe in (online, stored):
            batch = ExampleStream(recipe.examples, 0).batch(range(first, first + 4))
            condition = recipe.data.condition(batch)
            if "mask" in condition:
                condition["caption"] = condition["caption"] * condition["mask"][..., None]
            seen.append((recipe.data.clean_samples(batch), batch["noise"], batch["time"], condition))
        torch.testing.assert_close(*seen, rtol=0, atol=1e-5)


def test_a_cache_gives_the_batches_of_the_images_with_no_text_encoder(home, monkeypatch):
    online = pixart_recipe(*settings(home))
    encoders = watch_encoders(monkeypatch)
    stored = pixart_recipe(*settings(home), *cached(home / "cache"), "text_encoder.path=null")
    assert_same_batches(online, stored, batches=10)
    torch.testing.assert_close(stored.constants, online.constants, rtol=0, atol=0)
    assert not encoders
    assert stored.config.text_encoder == online.config.text_encoder
    assert [stored.data.caption(index) for index in range(4)] == list(CAPTIONS)


def test_a_recipe_with_a_base_is_cached_with_its_encoders(home, tmp_path):
    config = tmp_path / "lora.yaml"
    config.write_text(
        f"recipe: lora\noutput_dir: unused\nbase: {{path: {save_tiny_sdxl(tmp_path / 'sdxl')}}}\n"
        f"data: {{kind: captioned_folder, path: {home}/images/a}}\n"
        "train: {steps: 1, global_batch_size: 4}"
    )
    assert main(["cache", "--config", str(config), "--out", str(tmp_path / "cache")]) == 0
    online, stored = (
        make_recipe(load_recipe_config(str(config), overrides, print))
        for overrides in ([], cached(tmp_path / "cache"))
    )
    assert_same_batches(online, stored, batches=2)
    assert stored.data.conditioning.loaded is None


def test_one_rank_rewrites_what_is_missing_or_damaged(home, tmp_path):
    out = shutil.copytree(home / "cache", tmp_path / "cache")
    flip_byte(out / "shard-00001.safetensors", -100)
    with pytest.raises(UserError, match=r"shard-00001.* does not match its checksum at sample 31"):
        pixart_recipe(*settings(home), *cached(out)).data.read(31, None, 0)
    (out / "shard-00002.safetensors").unlink()
    (out / "manifest.json").unlink()
    with pytest.raises(UserError, match="is unfinished"):
        pixart_recipe(*settings(home), *cached(out))
    sound = (out / "shard-00000.safetensors").stat().st_ino
    assert main(command(home, out)) == 0
    assert files(out) == files(home / "cache")
    assert (out / "shard-00000.safetensors").stat().st_ino == sound


def test_an_unreadable_image_is_replaced_until_it_is_fixed(home, tmp_path, capsys):
    images = shutil.copytree(home / "images", tmp_path / "images")
    (images / "b/1.png").write_bytes(b"")
    assert main(command(home, tmp_path / "cache", f"data.path={images}")) == 0
    assert "b/1.png: it is empty. Another sample takes its place" in "".join(capsys.readouterr())
    shutil.copy(home / "images/b/1.png", images / "b")  # A wide one, which counted as a square.
    assert main(command(home, tmp_path / "cache", f"data.path={images}")) == 0
    assert "1 of 3 shards to write" in "".join(capsys.readouterr())
    assert files(tmp_path / "cache")["index.safetensors"] == files(home / "cache")["index.safetensors"]

    shutil.copy(images / "a/1.png", images / "a/0.png")
    assert main(command(home, tmp_path / "cache", f"data.path={images}")) == 0
    assert "1 of 3 shards to write" in "".join(capsys.readouterr())
    source = pixart_recipe(*settings(home), *cached(tmp_path / "cache")).data.source
    assert source.read(0, View()).values.shape == (4, 6, 12)
    assert source.buckets.sizes[source.bucket_of[0]] == (12, 24)


def test_a_short_first_caption_misleads_neither_the_shards_nor_the_disk_check(home, tmp_path, monkeypatch):
    images = save_captioned_folder(tmp_path / "images", 8, captions=["", *["long " * 30] * 7])
    monkeypatch.setattr("moediff.tools.cache.writer.MAX_CAPTIONED_SHARD_BYTES", 30_000)
    for name in ("MIN_SHARDS", "MIN_SHARD_SAMPLES"):
        monkeypatch.setattr(f"moediff.tools.cache.writer.{name}", 1)
    recipe = pixart_recipe(f"init_from={home}/base", f"data.path={images}", "text_encoder.max_length=100")
    writer = CacheWriter(recipe.data, torch.device("cpu"))
    list(writer.write_shards(tmp_path, list(range(writer.plan.shards))))
    sizes = [file.stat().st_size for file in tmp_path.glob("shard-*")]
    assert 20_000 < max(sizes) < 30_000
    assert writer.plan.sample_bytes * 8 == pytest.approx(sum(sizes), rel=0.05)


def test_an_encoder_at_another_path_is_compared_once(home, tmp_path, monkeypatch):
    keys = [*settings(home), *cached(home / "cache"), f"output_dir={tmp_path}/run"]
    with pytest.raises(UserError, match=rf"(?s)other is not the text encoder.*made with {home}/base"):
        pixart_recipe(*keys, f"text_encoder.path={save_tiny_pixart(tmp_path / 'other', seed=1)}")
    encoders = watch_encoders(monkeypatch)
    keys.append(f"text_encoder.path={shutil.copytree(home / 'base', tmp_path / 'moved')}")
    first = pixart_recipe(*keys)
    save_run(first)
    assert pixart_recipe(*keys).config.text_encoder == first.config.text_encoder
    assert [weights() for weights in encoders] == [None]


def test_a_cache_takes_no_constants_from_the_run_in_output_dir(home, tmp_path):
    recipe = pixart_recipe(*settings(home), f"output_dir={tmp_path}")
    recipe.constants = {name: torch.zeros_like(one) for name, one in recipe.constants.items()}
    save_run(recipe)
    assert data_to_cache(recipe.config, tmp_path / "out").constants["null_caption"].any()


def test_a_cache_is_not_continued_with_other_settings_or_data(home, capsys):
    before = files(home / "cache")
    for override, message in (
        ("text_encoder.max_length=9", "was begun with another text_encoder.max_length"),
        ("data.parts=[b, a]", "was begun on other data"),
        ("data.random_crop=true", "one crop of each image"),
    ):
        assert main(command(home, home / "cache", override)) == 2
        assert message in "".join(capsys.readouterr())
    assert files(home / "cache") == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.buckets=false", "was made with data.buckets=true"),
        ("model.input_size=12", "latents of 4×8×8 .* the model takes 4×12×12"),
        ("vae.scaling=0.3", "scaling of 0.5"),
        ("text_encoder.max_length=9", "has captions of 10 tokens"),
        ("text_encoder.fingerprint=abc", "was made with the text encoder"),
        ("text_encoder.null_caption=typo.pth", "read text_encoder.null_caption typo.pth"),
        ("data.prompt=new", "other captions than data.prompt"),
    ],
)
def test_a_cache_that_does_not_suit_the_run_is_refused(home, override, message):
    with pytest.raises(UserError, match=message):
        pixart_recipe(*settings(home), *cached(home / "cache"), override)


def opened(folder, model, kind="cache", **keys):
    return open_source(DataConfig(kind=kind, path=str(folder), **keys), model)


@pytest.mark.parametrize("kind", ["cache", "captioned_cache"])
def test_version_1_still_opens(kind):
    """It holds two grey images, of 0 and 255, with the captions `a` and `🦊 b`."""
    source = opened(VERSION_1, ModelInput((1, 2, 2), None, "text", 2, 16), kind)
    samples = [source.read(index, View()) for index in range(len(source))]
    assert np.array_equal([one.values for one in samples], [np.full((1, 2, 2), -1), np.full((1, 2, 2), 1)])
    assert [one.captions[0]["caption"].shape for one in samples] == [(3, 16), (5, 16)]
    assert (source.caption(1), source.constants["null_caption"].shape) == ("🦊 b", (6, 16))
    assert read_json(VERSION_1 / "plan.json", Plan) == source.plan
    assert [one.was_replaced for one in read_shard(VERSION_1, source.plan, 0).samples] == [False, False]
    # Each shard records the fingerprint that the first release computed.
    with safe_open(VERSION_1 / "shard-00000.safetensors", "np") as shard:
        assert shard.metadata() == {"shard": f"0 of {source.fingerprint}"}


def test_a_cache_serves_a_model_only_if_it_has_the_models_condition(home):
    model = pixart_recipe(*settings(home), *cached(home / "cache")).data.source.model
    captioned = opened(home / "cache", model, buckets=True).read(1, View())
    bare = opened(home / "cache", model._replace(condition="none"), buckets=True).read(1, View())
    assert np.array_equal(bare.values, captioned.values)
    assert (len(bare.captions), len(captioned.captions)) == (0, 1)
    with pytest.raises(UserError, match="has no labels"):
        opened(home / "cache", model._replace(condition="label"), buckets=True)
    with pytest.raises(UserError, match="has no captions"):
        opened(VERSION_1.parents[1] / "data/version-1/cache", model)
