"""kohya's folders and img2dataset's output, and what a start on captioned folders costs."""

import json
import os
from collections import Counter

import numpy as np
import pytest
import webdataset

from moediff.cli.main import main
from moediff.data.files import index
from moediff.data.listed_source import ListedSource
from moediff.data.stream import ExampleStream
from tests.support.images import assert_same_captioned, opened_for, settle
from tests.support.ranks import start_training
from tests.support.runs import logged_metrics
from tests.support.text import TINY_PIXART, pixart_recipe, save_captioned_folder, save_tiny_pixart

SIZES = [(30, 60), (40, 40), (60, 30)]


def captions(source):
    return [source.caption(number) for number in range(len(source))]


def downloaded(plain, has_text):
    """For each of the six images: its shard, its key, and its files by suffix."""
    for number in range(6):
        (height, width), caption = SIZES[number % 3], (plain / f"{number}.txt").read_text()
        record = {
            "caption": caption,
            "width": width,
            "height": height,
            "original_width": 9,
            "status": "success",
        }
        files = {"png": (plain / f"{number}.png").read_bytes(), "json": json.dumps(record, indent=4).encode()}
        yield f"{number // 4:05d}", f"{number:09d}", files | ({"txt": caption.encode()} if has_text else {})


@pytest.mark.parametrize("has_text", [True, False])
@pytest.mark.parametrize("as_shards", [True, False])
def test_img2datasets_output_reads_as_a_plain_folder(tmp_path, warned, monkeypatch, as_shards, has_text):
    save_captioned_folder(plain := tmp_path / "plain", 6, sizes=SIZES)
    twin = opened_for("text", "captioned_folder", plain, buckets=True)
    (out := tmp_path / "out").mkdir()
    samples = list(downloaded(plain, has_text))
    for shard in "00000", "00001":
        (out / f"{shard}.parquet").touch()
        (out / f"{shard}_stats.json").write_text("{}")
        own = [(key, files) for name, key, files in samples if name == shard]
        if as_shards:
            with webdataset.TarWriter(str(out / f"{shard}.tar"), encoder=False) as writer:
                for key, files in own:
                    writer.write({"__key__": key, **files})
        else:
            (out / shard).mkdir()
            for key, files in own:
                for suffix, content in files.items():
                    (out / shard / f"{key}.{suffix}").write_bytes(content)

    monkeypatch.delattr(ListedSource, "measure")  # The stored sizes must be enough.
    assert_same_captioned(opened_for("text", "auto", out, buckets=True), twin)
    assert warned() == []


@pytest.fixture
def kohya(tmp_path):
    save_captioned_folder(tmp_path / "img/6_red fox", 3, captions=["a", "b", "c"])
    save_captioned_folder(tmp_path / "img/2_owl", 2, captions=["d", "e"], seed=1)
    (tmp_path / "img/6_red fox/0.txt").unlink()
    (tmp_path / "img/2_owl/1.txt").rename(tmp_path / "img/2_owl/1.CAPTION")
    return tmp_path / "img"


def test_kohyas_folders_give_repeats_and_the_missing_captions(kohya, warned):
    source = opened_for("text", "auto", kohya)
    assert captions(source) == ["d", "e", "red fox", "b", "c"]
    assert (source.repeats, warned()) == ([(2, 2), (3, 6)], [])

    plain = opened_for("text", "captioned_folder", kohya, repeats=False)
    assert (captions(plain)[2], plain.repeats) == ("", [])
    old = opened_for("text", "captioned_folder", kohya, parts=["2_owl"], reading=1)
    assert (captions(old), old.repeats) == (["d", ""], [])


@pytest.mark.parametrize(("name", "count"), [("2024_trip", 7), ("007_bond", 7), ("0_off", 5)])
def test_years_and_numbering_are_no_repeats_and_zero_leaves_a_folder_out(kohya, warned, name, count):
    save_captioned_folder(kohya / name, 2)
    source = opened_for("text", "captioned_folder", kohya)
    assert (len(source), sum(count * times for count, times in source.repeats)) == (count, 17 + count)
    assert ["0 repeats" in line for line in warned()] == [True] * (count == 5)


def test_a_second_caption_file_is_counted_and_can_be_chosen(kohya, warned):
    (kohya / "2_owl/0.caption").write_text("other")
    assert captions(opened_for("text", "captioned_folder", kohya))[0] == "d"
    assert "data.caption_suffix chooses" in warned()[0]
    assert captions(opened_for("text", "captioned_folder", kohya, caption_suffix="caption"))[0] == "other"


def shown(recipe, count):
    picks = ExampleStream(recipe.examples, seed=0).pick(range(count))
    examples = (recipe.examples.example(sample, np.random.default_rng(0)) for _, sample in picks)
    return sorted(Counter(example["data"].tobytes() for example in examples).values())


@pytest.mark.thorough
def test_an_epoch_has_each_images_repeats_also_from_a_cache(kohya, tmp_path):
    keys = [f"init_from={save_tiny_pixart(tmp_path / 'base')}", f"output_dir={tmp_path / 'run'}"]
    keys += ["data.buckets=false", "data.flip=false"]
    assert (
        main(["cache", "--config", str(TINY_PIXART), *keys, f"data.path={kohya}", f"--out={tmp_path}/cache"])
        == 0
    )
    for kind, path in ("captioned_folder", kohya), ("auto", tmp_path / "cache"):
        recipe = pixart_recipe(*keys, f"data.kind={kind}", f"data.path={path}")
        assert shown(recipe, 22) == [2, 2, 6, 6, 6]
        assert "each shown 2 or 6 times an epoch" in recipe.data.describe()

    keys += [f"data.path={kohya}", "train.epochs=1", "train.global_batch_size=4", "log.every=1"]
    with start_training(1, tmp_path, ["--config", str(TINY_PIXART), *keys], None) as started:
        started.expect(0)
    assert len(logged_metrics(tmp_path / "run")) == 6


def test_a_held_out_image_is_not_repeated_in_training(tmp_path):
    save_captioned_folder(tmp_path / "img/3_fox", 5)
    save_captioned_folder(tmp_path / "img/1_owl", 5, seed=1)
    keys = [f"init_from={save_tiny_pixart(tmp_path / 'base')}", f"data.path={tmp_path / 'img'}"]
    recipe = pixart_recipe(*keys, f"output_dir={tmp_path}/run", "validation.samples=1", "data.flip=false")
    assert len(shown(recipe, 40)) == 9


@pytest.fixture
def many(tmp_path, monkeypatch):
    """Too many files for each to be checked at a start."""
    monkeypatch.setattr(index, "SPOT_CHECKS", 2)
    return settle(save_captioned_folder(tmp_path / "images/inner", 40, sizes=SIZES).parent)


def test_a_later_start_lists_nothing_and_checks_only_a_few_files(many, monkeypatch):
    first, stamped, stat = opened_for("text", "auto", many, buckets=True), [], os.stat
    monkeypatch.delattr(os, "scandir")
    monkeypatch.setattr(os, "stat", lambda path, **how: stamped.append(str(path)) or stat(path, **how))
    second = opened_for("text", "auto", many, buckets=True)
    monkeypatch.undo()
    assert len({path for path in stamped if "/inner/" in path}) == 4
    assert_same_captioned(second, first)


def test_a_caption_that_is_edited_in_place_is_never_stale(many, warned):
    before = opened_for("text", "captioned_folder", many)
    (many / "inner/7.txt").write_text("edited")
    assert opened_for("text", "captioned_folder", many).caption(7) == "edited"
    assert "7.png has been edited since the folder was listed" in warned()[0]
    assert opened_for("text", "captioned_folder", many).fingerprint != before.fingerprint
