"""`data.kind` may be left out where the files leave no doubt."""

import pytest

from moediff.data.config import DataConfig
from moediff.data.detection import with_found_kind
from moediff.errors import UserError
from moediff.recipes.registry import load_recipe_config


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def kind_of(path, condition, **keys):
    return with_found_kind(DataConfig(path=str(path), **keys), condition)[0].kind


@pytest.mark.parametrize(
    ("names", "condition", "kind"),
    [
        ("cat/a.jpg dog/b.JPEG README.txt", "label", "folder"),
        ("1_cat/a.jpg 2_dog/b.jpg", "label", "folder"),
        ("README.md assets/banner.png data/train.parquet", "label", "parquet"),
        ("a.png a.txt", "none", "folder"),
        ("dataset.json 00000/img0.png", "label", "folder"),
        ("dataset.json 00000/img0.npy", "label", "npy"),
        ("imagenet256_features/0.npy imagenet256_labels/0.npy", "label", "npy"),
        ("cat/a.npz", "label", "npz"),
        ("a.png a.txt", "text", "captioned_folder"),
        ("10_fox/a.png 10_fox/a.npz", "text", "captioned_folder"),
        ("00000/0.jpg 00000/0.txt 00000/0.json 00000.parquet 00000_stats.json", "text", "captioned_folder"),
        ("00000.tar 00000.parquet 00000_stats.json", "text", "webdataset"),
        ("README.md banner.png data/train-00000-of-00001.parquet", "label", "parquet"),
        ("train/metadata.jsonl train/a.png", "text", "metadata"),
        ("metadata.csv a.png", "none", "metadata"),
        ("InternData/data_info.json InternImgs/a.png", "text", "pixart"),
        ("train-images-idx3-ubyte.gz", "label", "idx"),
        ("cifar-10-batches-py/data_batch_1", "none", "cifar10"),
        ("train test meta", "label", "cifar100"),
        ("wnids.txt train/n01/images/a.JPEG", "label", "tiny_imagenet"),
        ("manifest.json shard-00000.safetensors", "text", "cache"),
    ],
)
def test_each_layout_is_recognised(tmp_path, names, condition, kind):
    assert kind_of(touch(tmp_path, names), condition) == kind


def test_files_and_patterns_are_recognised_by_their_names(tmp_path):
    touch(tmp_path, "a.parquet list.csv a.png")
    names = ["a.parquet", "list.csv", "train-{000..009}.tar", "*.parquet"]
    assert [kind_of(tmp_path / name, "text") for name in names] == [
        "parquet",
        "metadata",
        "webdataset",
        "parquet",
    ]


@pytest.mark.parametrize(
    ("names", "condition", "kinds"),
    [
        ("a.tar b.parquet", "text", ("parquet", "webdataset")),
        ("metadata.csv a.png a.txt", "text", ("captioned_folder", "metadata")),
        ("00000/0.jpg 00000/0.txt", "label", ("captioned_folder", "folder")),
        ("metadata.csv images/a.png", "label", ("folder", "metadata")),
        ("cat/a.png cat/a.npz", "label", ("folder", "npz")),
    ],
)
def test_two_readings_are_both_named(tmp_path, names, condition, kinds):
    with pytest.raises(UserError, match="can be read in 2 ways.*\n.*kind={},.*\n.*kind={},".format(*kinds)):
        kind_of(touch(tmp_path, names), condition)


def test_other_keys_help_or_are_refused_for_the_kind_that_is_found(tmp_path):
    assert kind_of(touch(tmp_path, "a.png"), "text", prompt="sks") == "captioned_folder"
    with pytest.raises(
        UserError, match=r"read as data\.kind=folder, since it has a\.png(?s:.*)data\.split is"
    ):
        kind_of(tmp_path, "none", split="test")
    with pytest.raises(UserError, match=r"has no data that moediff knows.*set data\.kind"):
        kind_of(touch(tmp_path / "other", "notes.txt"), "none")
    with pytest.raises(UserError, match=r"does not exist.*data\.kind=parquet"):
        kind_of("lab/bees", "label")


@pytest.mark.parametrize(
    ("config", "names", "more", "kind"),
    [
        ("digits", "cat/a.png", [], "auto"),
        ("promoe_b", "cat/a.png", [], "auto"),
        ("promoe_b", "cat/a.png", ["data.kind=cache"], "cache"),
        ("promoe_b", "notes.txt", [], "cache"),
        ("promoe_b", "notes.txt", ["data.kind=null"], "auto"),
        ("pixart_lora", "metadata.csv a.png a.txt", [], "metadata"),
        ("pixart_lora_digits", "metadata.csv a.png", [], "auto"),
        ("pixart_lora_digits", "metadata.csv a.png", ["data.prompt=sks"], "captioned_folder"),
        ("pixart_lora_digits", "a.png", [], "captioned_folder"),
    ],
)
def test_a_files_kind_gives_way_only_to_a_path_that_it_cannot_read(tmp_path, config, names, more, kind):
    overrides = [f"data.path={touch(tmp_path, names)}", *more]
    assert load_recipe_config(config, overrides, print).data.kind == kind
