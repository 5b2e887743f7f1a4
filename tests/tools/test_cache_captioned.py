import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from moediff.cli.main import main
from moediff.data.cache.captioned import CaptionedPlan, inspect_shard
from moediff.data.cache.manifest import read_record
from moediff.data.stream import ExampleStream
from moediff.data.text.config import TextDataConfig
from moediff.data.text.opening import open_text_source
from moediff.data.text.source import Reader, View
from moediff.errors import UserError
from moediff.recipes.registry import load_recipe_config, recipe_class
from moediff.tools.cache.captioned import CaptionedCacheMaker
from moediff.tools.cache.command import cache_maker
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


def assert_same_lessons(online, stored, batches):
    for first in range(0, 4 * batches, 4):
        told = []
        for recipe in (online, stored):
            batch = ExampleStream(recipe.examples, 0).batch(range(first, first + 4))
            condition = recipe.task.condition(batch)
            if "mask" in condition:
                condition["caption"] = condition["caption"] * condition["mask"][..., None]
            told.append((recipe.task.clean_samples(batch), batch["noise"], batch["time"], condition))
        torch.testing.assert_close(*told, rtol=0, atol=1e-5)


def test_a_cache_teaches_what_the_images_do_with_no_text_encoder(home, monkeypatch):
    online = pixart_recipe(*settings(home))
    encoders = watch_encoders(monkeypatch)
    stored = pixart_recipe(*settings(home), *cached(home / "cache"), "text_encoder.path=null")
    assert_same_lessons(online, stored, batches=10)
    torch.testing.assert_close(stored.constants, online.constants, rtol=0, atol=0)
    assert not encoders
    assert stored.config.text_encoder == online.config.text_encoder
    assert [stored.task.caption(index) for index in range(4)] == list(CAPTIONS)


def test_a_recipe_with_a_base_is_cached_with_its_encoders(home, tmp_path):
    config = tmp_path / "lora.yaml"
    config.write_text(
        f"recipe: lora\noutput_dir: unused\nbase: {{path: {save_tiny_sdxl(tmp_path / 'sdxl')}}}\n"
        f"data: {{kind: captioned_folder, path: {home}/images/a}}\n"
        "train: {steps: 1, global_batch_size: 4}"
    )
    assert main(["cache", "--config", str(config), "--out", str(tmp_path / "cache")]) == 0
    online, stored = (
        recipe_class("lora")(load_recipe_config(str(config), overrides, print), ())
        for overrides in ([], cached(tmp_path / "cache"))
    )
    assert_same_lessons(online, stored, batches=2)
    assert stored.task.conditioning.loaded is None


def test_one_rank_mends_what_is_missing_or_damaged(home, tmp_path):
    out = shutil.copytree(home / "cache", tmp_path / "cache")
    flip_byte(out / "shard-00001.safetensors", -100)
    with pytest.raises(UserError, match=r"shard-00001.* does not match its checksum at sample 31"):
        pixart_recipe(*settings(home), *cached(out)).task.read(31, None, 0)
    (out / "shard-00002.safetensors").unlink()
    (out / "manifest.json").unlink()
    with pytest.raises(UserError, match="is unfinished"):
        pixart_recipe(*settings(home), *cached(out))
    sound = (out / "shard-00000.safetensors").stat().st_ino
    assert main(command(home, out)) == 0
    assert files(out) == files(home / "cache")
    assert (out / "shard-00000.safetensors").stat().st_ino == sound


def test_an_unreadable_image_is_replaced_until_it_is_mended(home, tmp_path, capsys):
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
    source = pixart_recipe(*settings(home), *cached(tmp_path / "cache")).task.source
    assert source.read(0, View()).values.shape == (4, 6, 12)
    assert source.buckets.sizes[source.bucket_of[0]] == (12, 24)


def test_a_short_first_caption_misleads_neither_the_shards_nor_the_disk_check(home, tmp_path, monkeypatch):
    images = save_captioned_folder(tmp_path / "images", 8, captions=["", *["long " * 30] * 7])
    monkeypatch.setattr("moediff.tools.cache.captioned.MAX_SHARD_BYTES", 30_000)
    for name in ("MIN_SHARDS", "MIN_SHARD_SAMPLES"):
        monkeypatch.setattr(f"moediff.tools.cache.folder.{name}", 1)
    recipe = pixart_recipe(f"init_from={home}/base", f"data.path={images}", "text_encoder.max_length=100")
    maker = CaptionedCacheMaker(recipe.task, recipe.network.sample_shape)
    list(maker.write_shards(tmp_path, list(range(maker.plan.shards))))
    sizes = [file.stat().st_size for file in tmp_path.glob("shard-*")]
    assert 20_000 < max(sizes) < 30_000
    assert maker.plan.sample_bytes * 8 == pytest.approx(sum(sizes), rel=0.05)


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
    assert (
        cache_maker(recipe.config, tmp_path / "out", torch.device("cpu")).task.constants["null_caption"].any()
    )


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
        ("model.input_size=12", "samples of 4×8×8. This one takes 4×12×12"),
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


def test_version_1_still_opens():
    """It holds two grey images, of 0 and 255, with the captions `a` and `🦊 b`."""
    folder = Path(__file__).with_name("captioned-cache-version-1")
    source = open_text_source(
        TextDataConfig(kind="captioned_cache", path=str(folder)), Reader((1, 2, 2), 2, 16, None)
    )
    samples = [source.read(index, View()) for index in range(len(source))]
    assert np.array_equal([one.values for one in samples], [np.full((1, 2, 2), -1), np.full((1, 2, 2), 1)])
    assert [one.captions[0]["caption"].shape for one in samples] == [(3, 16), (5, 16)]
    assert (source.caption(1), source.constants["null_caption"].shape) == ("🦊 b", (6, 16))
    assert read_record(folder / "plan.json", CaptionedPlan) == source.plan
    assert inspect_shard(folder, source.plan, 0, source.bucket_of) == []
