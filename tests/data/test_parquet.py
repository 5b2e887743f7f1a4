"""Parquet as `datasets`, pandas and img2dataset write it, against the same images in a plain folder."""

import os
import shutil
from functools import partial

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from huggingface_hub import constants
from pyarrow import parquet
from safetensors.numpy import load_file

from moediff.cli.main import main
from moediff.data.config import DataConfig
from moediff.data.source import ModelInput, View, open_test_source
from moediff.errors import UserError
from moediff.recipes.registry import load_recipe_config
from tests.support.hub import use_offline_cache
from tests.support.images import (
    CLASSES,
    assert_same_captioned,
    assert_same_samples,
    flip_byte,
    opened,
    opened_for,
    png,
    read_all,
    save_images,
    settle,
)
from tests.support.runs import TINY, assert_same_run, finish, logged_metrics
from tests.support.text import save_captioned_folder
from tests.support.vae import save_small_vae

COUNT = 12
LABELS = [number * len(CLASSES) // COUNT for number in range(COUNT)]


@pytest.fixture
def twin(tmp_path):
    return opened("folder", save_images(tmp_path / "images", COUNT))


def labelled(first_seed=0, label="label"):
    images = [{"bytes": png(first_seed + number), "path": f"{number}.png"} for number in range(COUNT)]
    features = datasets.Features({"image": datasets.Image(), label: datasets.ClassLabel(names=CLASSES)})
    return datasets.Dataset.from_dict({"image": images, label: LABELS}, features)


def save_split(folder, split="train", first_seed=0, shards=2):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(shards):
        file = folder / f"{split}-{number:05d}-of-{shards:05d}.parquet"
        labelled(first_seed).shard(shards, number).to_parquet(file, batch_size=4)
    return folder


def save_table(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns), path, row_group_size=5, **options)
    return path


def pack_bytes(indexes):
    return sum(pack.stat().st_size for pack in indexes.glob("*.pack"))


def test_a_hub_folder_reads_as_the_same_images_in_class_folders(tmp_path, twin, warned):
    for split, seed in ("train", 0), ("test", 50), ("train_extra", 70):
        save_split(tmp_path / "set/data", split, seed)
    source = opened("parquet", tmp_path / "set")
    assert_same_samples(source, twin)
    assert (source.class_names, warned()) == (CLASSES, [])

    test = open_test_source(DataConfig(kind="parquet", path=str(tmp_path / "set")), ModelInput((3, 16, 16)))
    assert_same_samples(test, opened("folder", save_images(tmp_path / "test", COUNT, 50)))
    assert opened("parquet", tmp_path / "set/data/test-*.parquet").fingerprint == test.fingerprint
    assert opened("parquet", tmp_path / "set", split="train_extra").fingerprint != source.fingerprint


@pytest.mark.parametrize(
    ("options", "is_copied"),
    [
        ({"compression": "none"}, False),
        ({"compression": "none", "use_dictionary": False, "data_page_version": "2.0"}, False),
        ({"compression": "snappy"}, True),
        ({"compression": "zstd", "use_dictionary": False}, True),
    ],
)
def test_only_compressed_images_are_copied(tmp_path, twin, indexes, options, is_copied):
    images = list(map(png, range(COUNT)))
    source = opened("parquet", save_table(tmp_path / "a.parquet", {"jpg": images, "cls": LABELS}, **options))
    assert_same_samples(source, twin)
    assert pack_bytes(indexes) == is_copied * sum(map(len, images))


def test_repeated_images_and_delta_encoding_are_read_right(tmp_path):
    images = [png(number % 2) for number in range(COUNT)]
    delta = {"use_dictionary": False, "column_encoding": {"image": "DELTA_BYTE_ARRAY"}}
    for name, options in ("dictionary", {}), ("delta", delta):
        file = save_table(tmp_path / name, {"image": images, "label": LABELS}, compression="none", **options)
        values = read_all(opened("parquet", file))[0]
        np.testing.assert_equal(values, np.tile(values[:2], (COUNT // 2, 1, 1, 1)))
        assert (values[0] != values[1]).any()


def test_pandas_paths_and_class_names_are_numbered_as_folders_are(tmp_path, twin):
    paths = [f"images\\{CLASSES[label]}\\{number:03d}.png" for number, label in enumerate(LABELS)]
    frame = pd.DataFrame({"file_name": paths, "species": pd.Categorical([CLASSES[n] for n in LABELS])})
    frame[::-1].to_parquet(tmp_path / "metadata.parquet")
    source = opened("parquet", tmp_path, label_column="species")
    np.testing.assert_equal([column[::-1] for column in read_all(source)], read_all(twin))
    assert source.class_names == CLASSES


@pytest.mark.parametrize("buckets", [False, True])
def test_captions_read_as_in_a_folder_and_failed_downloads_are_counted(tmp_path, warned, buckets):
    save_captioned_folder(tmp_path / "plain", 6, sizes=[(30, 60), (40, 40), (60, 30)])
    images = [(tmp_path / f"plain/{number}.png").read_bytes() for number in range(6)]
    texts = [(tmp_path / f"plain/{number}.txt").read_text() for number in range(6)]
    columns = {"caption": ["lost", *texts], "txt": [None, *texts], "jpg": [None, *images], "url": ["a"] * 7}
    file = save_table(tmp_path / "out/00000.parquet", columns)

    source = opened_for("text", "parquet", file.parent, buckets=buckets)
    assert warned() == [f"Skipped 1 row(s) in {file.parent}, such as row 0 of {file}. They have no image."]
    assert len(set(source.bucket_of.tolist())) == (3 if buckets else 1)
    assert_same_captioned(source, opened_for("text", "captioned_folder", tmp_path / "plain", buckets=buckets))
    kinds = ("parquet", file), ("captioned_folder", tmp_path / "plain")
    prompted = (opened_for("text", *kind, buckets=buckets, prompt="sks").read(0, View()) for kind in kinds)
    np.testing.assert_equal(*map(tuple, prompted))


def test_the_model_decides_which_columns_are_needed(tmp_path):
    file = save_table(tmp_path / "a.parquet", {"img": [png(0), png(1)], "captions": [["a", " b"], []]})
    source = opened_for("text", "parquet", file)
    assert [source.read(n, View(caption=None)).captions for n in range(2)] == [["a", "b"], [""]]
    assert opened_for("text", "parquet", file, prompt="sks").read(0, View()).captions == ["sks"]
    assert opened_for("none", "parquet", file).read(0, View())[2:4] == (None, ())


CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/learn-*}
  - {split: check, path: [small/other.parquet]}
- config_name: large
  data_files: large/*.parquet
dataset_info:
- config_name: small
  features:
  - {name: image, dtype: image}
  - name: label
    dtype: {class_label: {names: {'0': ant, '1': bee, '2': ëmu}}}
---
A data set.
"""


def test_a_card_gives_subsets_splits_and_class_names_as_it_does_to_datasets(tmp_path, twin):
    for name, seed in ("small/learn-0", 0), ("small/other", 20), ("large/all", 40):
        images = [{"bytes": png(seed + number), "path": "a.png"} for number in range(COUNT)]
        save_table(tmp_path / f"set/{name}.parquet", {"image": images, "label": LABELS})
    (tmp_path / "set/README.md").write_bytes(CARD.replace("\n", "\r\n").encode())

    source = opened("parquet", tmp_path / "set", subset="small")
    assert_same_samples(source, twin)
    assert source.class_names == CLASSES
    for subset, split in ("small", "train"), ("small", "check"), ("large", "train"):
        builder = datasets.load_dataset_builder(str(tmp_path / "set"), subset, cache_dir=tmp_path / "theirs")
        ours = opened("parquet", tmp_path / "set", subset=subset, split=split)
        assert [str(shard.file) for shard in ours.shards] == list(builder.config.data_files[split])
    with pytest.raises(
        UserError, match=r"README\.md has no default subset\. Set data\.subset to small or large"
    ):
        opened("parquet", tmp_path / "set")
    with pytest.raises(UserError, match=r"set has no split test\. Set data\.split to train or check"):
        opened("parquet", tmp_path / "set", subset="small", split="test")


def test_a_wrong_split_is_never_read_in_place_of_another(tmp_path, warned):
    file = save_split(tmp_path / "held/data", "validation") / "validation-00001-of-00002.parquet"
    with pytest.raises(UserError, match=r"held has no split train\. Set data\.split to validation"):
        opened("parquet", tmp_path / "held")
    with pytest.raises(UserError, match=r"names the files themselves.*Remove those keys"):
        opened("parquet", file, split="train")
    file.unlink()
    assert len(opened("parquet", tmp_path / "held", split="val")) == COUNT // 2
    assert warned() == [f"Only 1 of 2 parquet files are read. {file.with_suffix('')} is not among them."]

    for subset in "large", "small":
        save_split(tmp_path / "both" / subset)
    with pytest.raises(UserError, match=r"Set data\.subset to large or small"):
        opened("parquet", tmp_path / "both")
    assert len(opened("parquet", tmp_path / "both", subset="small")) == COUNT
    assert len(opened("parquet", tmp_path / "both/**/*train*")) == 2 * COUNT


@pytest.mark.parametrize(
    ("condition", "columns", "keys", "message"),
    [
        (
            "label",
            {"image": [png(0)], "kind": [1]},
            {},
            r"no column of classes.*\nSet data.label_column to kind",
        ),
        ("label", {"image": [png(0)], "label": [1]}, {"label_column": "y"}, "no column y .*\n.* to label"),
        ("label", {"image": [png(0)], "label": [-1]}, {}, "row 0, has -1 as its label.*data.split"),
        ("label", {"image": [png(0)], "label": [0.5]}, {}, r"only image \(binary\), label \(double\)"),
        (
            "text",
            {"image": [png(0)], "alt": ["a"]},
            {},
            "no column of captions.*\nSet data.caption_column to alt",
        ),
        (
            "none",
            {"left": [png(0)], "right": [png(1)]},
            {},
            "several columns. Set data.image_column to left or",
        ),
        ("text", {"URL": ["a"], "TEXT": ["a"]}, {}, "no column of images.*\n.*img2dataset"),
        ("none", {"image": ["https://example.org/a.png"]}, {}, "row 0, has the URL.*img2dataset"),
    ],
)
def test_a_missing_or_wrong_column_is_named_with_its_file(tmp_path, condition, columns, keys, message):
    with pytest.raises(UserError, match=f"a.parquet.*{message}"):
        opened_for(condition, "parquet", save_table(tmp_path / "a.parquet", columns), **keys)


def zero_start(path):
    with path.open("r+b") as file:
        file.seek(4)
        file.write(bytes(200))


@pytest.mark.parametrize(
    ("spoil", "cure"),
    [
        (lambda path: os.truncate(path, path.stat().st_size // 2), "download it again"),
        (lambda path: os.truncate(path, 0), "download it again"),
        (zero_start, "download it again"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, indexes, spoil, cure):
    spoil(save_split(tmp_path) / "train-00001-of-00002.parquet")
    with pytest.raises(UserError, match=f"train-00001-of-00002.parquet is .*{cure}"):
        opened("parquet", tmp_path)
    assert len(list(indexes.glob("*.pack"))) == 1


def test_an_unreadable_image_is_replaced_and_a_damaged_pack_is_made_again(tmp_path, indexes, warned):
    file = save_table(tmp_path / "a.parquet", {"image": [png(0), b"no image"], "label": [0, 0]})
    values = read_all(opened("parquet", settle(tmp_path)))[0]
    np.testing.assert_equal(values[0], values[1])
    assert warned()[0].startswith(f"Cannot read row 1 of {file}: it is no JPEG")

    (pack,) = indexes.glob("*.pack")
    flip_byte(pack, 100)
    with pytest.raises(UserError, match=r"\.pack has changed at byte 0 .*Delete it"):
        read_all(opened("parquet", tmp_path))
    pack.unlink()
    np.testing.assert_equal(read_all(opened("parquet", tmp_path))[0], values)


def test_a_later_start_opens_no_parquet_file_and_the_fingerprint_follows_the_content(tmp_path, monkeypatch):
    first = opened("parquet", settle(save_split(tmp_path / "a")))
    assert opened("parquet", save_split(tmp_path / "b", shards=3)).fingerprint == first.fingerprint
    assert opened("parquet", save_split(tmp_path / "c", first_seed=1)).fingerprint != first.fingerprint
    monkeypatch.delattr(parquet, "ParquetFile")
    assert_same_samples(opened("parquet", tmp_path / "a"), first)


def test_a_cache_folder_that_cannot_be_written_is_named(tmp_path, indexes):
    indexes.parent.write_text("a file in the way")
    with pytest.raises(UserError, match=r"Cannot write .*\.pack(?s:.*)XDG_CACHE_HOME"):
        opened("parquet", save_split(tmp_path))


def test_parquet_feeds_the_cache_as_a_folder_does(tmp_path):
    model = ["model.in_channels=4", f"vae.path={save_small_vae(tmp_path / 'vae')}", "output_dir=unused"]
    for name, path in ("a", save_split(tmp_path / "set")), ("b", save_images(tmp_path / "images", COUNT)):
        assert (
            main(["cache", "--config", str(TINY), *model, f"data.path={path}", f"--out={tmp_path / name}"])
            == 0
        )
    np.testing.assert_equal(*(load_file(tmp_path / name / "shard-00000.safetensors") for name in "ab"))


def add_commit(cache, commit, first_seed):
    """A commit of lab/bees in the Hub's cache, as `hf download` leaves it. `main` then points to it."""
    repository = cache / "datasets--lab--bees"
    for folder in "blobs", "refs", f"snapshots/{commit}/data":
        (repository / folder).mkdir(parents=True, exist_ok=True)
    for file in list(save_split(cache / "draft", first_seed=first_seed).iterdir()):
        blob = file.rename(repository / f"blobs/{commit[0]}{file.stem}")
        (repository / f"snapshots/{commit}/data/{file.name}").symlink_to(f"../../../blobs/{blob.name}")
    (repository / "refs/main").write_text(commit)


def test_a_hub_name_is_read_from_the_cache_at_its_revision(tmp_path, twin, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    add_commit(tmp_path / "hub", "a" * 40, 0)
    source = opened("parquet", "lab/bees")
    assert_same_samples(source, twin)

    add_commit(tmp_path / "hub", "b" * 40, 50)
    assert opened("parquet", "lab/bees").fingerprint != source.fingerprint
    assert opened("parquet", source.pinned_path).fingerprint == source.fingerprint
    with pytest.raises(UserError, match=r"lab/bees has no split test\. Set data\.split to train"):
        opened("parquet", "lab/bees", split="test")
    with pytest.raises(UserError, match=r"lab/wasps, which does not exist here(?s:.*)hf download lab/wasps"):
        opened("parquet", "lab/wasps")


@pytest.mark.thorough
def test_a_run_on_a_hub_name_keeps_its_commit(tmp_path):
    keys, prepare = ["data.kind=parquet", "data.path=lab/bees"], partial(use_offline_cache, tmp_path / "hub")
    for steps, commit in (1, "a" * 40), (2, "b" * 40):
        add_commit(tmp_path / "hub", commit, 50 * steps)
        finish(tmp_path / "run", *keys, f"train.steps={steps}", ranks=1, prepare=prepare)
    keys.append(f"output_dir={tmp_path / 'run'}")
    assert "Resuming from" in (tmp_path / "run/train.log").read_text()
    assert load_recipe_config(str(TINY), keys, print).data.path == f"lab/bees@{'a' * 40}"


@pytest.mark.thorough
def test_a_run_on_parquet_goes_on_with_two_ranks_as_it_would_with_one(tmp_path):
    data = f"data.path={save_split(tmp_path / 'set')}", "optimizer.name=sgd"
    finish(tmp_path / "whole", *data, "train.steps=3", ranks=1)
    for steps, ranks in (1, 1), (3, 2):
        finish(tmp_path / "resumed", *data, f"train.steps={steps}", ranks=ranks)
    whole, resumed = (
        [step["loss"] for step in logged_metrics(tmp_path / run)] for run in ("whole", "resumed")
    )
    assert resumed == pytest.approx(whole, rel=1e-5)


def test_a_run_equals_that_on_a_folder_and_resumes_exactly_after_the_files_moved(tmp_path):
    def train(run, steps, *data):
        return finish(tmp_path / run, *data, f"train.steps={steps}", ranks=1)

    train("whole", 2, "data.kind=folder", f"data.path={save_images(tmp_path / 'images', COUNT)}")
    log = train("resumed", 1, f"data.path={settle(save_split(tmp_path / 'set'))}", "data.workers=1")
    assert "read as data.kind=parquet, since it has train-00000-of-00002.parquet" in log
    train("resumed", 2, f"data.path={shutil.move(tmp_path / 'set', tmp_path / 'moved')}")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
