import io
import json
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

from moediff.data.formats import webdataset
from moediff.data.source import View
from moediff.errors import UserError
from tests.support.images import (
    assert_same_captioned,
    assert_same_samples,
    flip_byte,
    opened,
    opened_for,
    png,
    random_image,
    read_all,
    save_images,
    save_tar,
    settle,
)
from tests.support.runs import assert_same_run, finish


def as_timm(number):
    label, key = number // 4, f"n{number:08d}"
    details = json.dumps({"label": label, "width": 24, "height": 20, "filename": f"{key}.JPEG"})
    return [(f"{key}.cls", b"%d" % label), (f"{key}.jpg", png(number)), (f"{key}.json", details.encode())]


def with_json_only(number):
    return as_timm(number)[1:]


def in_long_folders(number):
    return [(f"./{'ü' * 90}/v1.0/{name.upper()}", content) for name, content in as_timm(number)]


def with_strays(number):
    return [
        (f"._n{number:08d}.jpg", b"?"),
        *as_timm(number),
        (f"n{number:08d}.seg.png", b"?"),
        ("README", b""),
    ]


def with_one_key(number):
    return [(f"sample{name[9:]}", content) for name, content in as_timm(number)]


def save_shards(folder, members=as_timm, **options):
    for shard, numbers in enumerate([range(5), range(0), range(5, 12)]):
        content = [member for number in numbers for member in members(number)]
        save_tar(folder / f"set-train-{shard:04d}.tar", content, **options)
    return folder


@pytest.fixture
def twin(tmp_path):
    return opened("folder", save_images(tmp_path / "images", 12))


@pytest.mark.parametrize("members", [as_timm, with_json_only, in_long_folders, with_strays, with_one_key])
@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_shards_read_as_the_same_images_in_folders(tmp_path, twin, members, form):
    source = opened("webdataset", save_shards(tmp_path / "shards", members, format=form), max_unreadable=0)
    assert_same_samples(source, twin)
    assert (source.num_classes, source.class_names) == (3, None)


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
def test_a_shard_packed_with_tar_may_hold_its_labels_last(tmp_path, twin):
    members = sorted((member for n in range(12) for member in as_timm(n)[:2]), key=lambda m: "cls" in m[0])
    for name, content in members:
        (tmp_path / name).write_bytes(content)
    subprocess.run(["tar", "cf", "all.tar", *(name for name, _ in members)], cwd=tmp_path, check=True)
    assert_same_samples(opened("webdataset", tmp_path / "all.tar"), twin)


def test_splits_are_never_mixed_and_a_pattern_chooses_one(tmp_path):
    whole = opened("webdataset", save_shards(tmp_path))
    save_tar(tmp_path / "set-validation-0000.tar", as_timm(0))
    with pytest.raises(UserError, match=r"more than one split.*\*train\*\.tar"):
        opened("webdataset", tmp_path)
    for pattern in ("*train*.tar", "set-train-{0000..0002}.tar"):
        assert opened("webdataset", tmp_path / pattern).fingerprint == whole.fingerprint
    for pattern, message in [
        ("set-train-{0000..0004}.tar", r"2 shard\(s\).*missing, such as .*0003"),
        ("set-train-{0..99999999999999999999}.tar", "from 1 to 100,000"),
        ("*test*.tar", r"no \.tar files"),
        ("nowhere/at/all", r"no \.tar files"),
    ]:
        with pytest.raises(UserError, match=message):
            opened("webdataset", tmp_path / pattern)


def test_shards_are_indexed_once_and_again_after_a_change(tmp_path, monkeypatch):
    scanned, scan = [], webdataset.list_entries
    monkeypatch.setattr(webdataset, "list_entries", lambda *given: scanned.append(given) or scan(*given))
    first = opened("webdataset", settle(save_shards(tmp_path)))
    assert_same_samples(opened("webdataset", tmp_path), first)
    assert len(scanned) == 3
    save_tar(tmp_path / "set-train-0001.tar", [*as_timm(20), *as_timm(21), *as_timm(22)])
    assert len(opened("webdataset", settle(tmp_path))) == 15


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.cls", b"7\r\n"),
        ("a.cls", b"\xef\xbb\xbf 007"),
        ("a.cls", "7\r\n".encode("utf-16")),
        ("a.cls", b"7.0"),
        ("a.json", b"7"),
        ("a.json", b'{"cls": "7"}'),
        ("a.json", '{"name": "é", "label": 7.0}'.encode("utf-8-sig")),
        ("a.json", '{"name": "é", "label": 7}'.encode("cp1252")),
    ],
)
def test_labels_as_people_write_them(tmp_path, name, content):
    source = opened("webdataset", save_tar(tmp_path / "a.tar", [("a.png", png(0)), (name, content)]))
    assert source.read(0, View()).label == 7


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.png", b""), ("a.cls", b"tench")], "a.cls in .* holds 'tench'"),
        ([("a.png", b""), ("a.cls", b"-1")], "whole number from 0"),
        ([("a.png", b""), ("a.cls", b"1.000")], "holds '1.000'"),
        ([("a.png", b""), ("a.cls", b"1000000")], "to 999,999"),
        ([("a.png", b""), ("a.cls", b"1" * (2**20 + 1))], "larger than 1 MiB"),
        ([("a.png", b""), ("a.json", b'{"caption": "a fish"}')], 'under "label"'),
        ([("a.png", b""), ("a.json", b'{"label": true}')], "whole number"),
        ([("a.png", b""), ("a.json", b"{'label': 1}")], "a.json in .* cannot be read"),
        ([("fish/a.png", b"")], "use data.kind=folder"),
        ([("a.npy", b""), ("a.cls", b"1")], r"a sample of \.npy \.cls"),
        ([("a.png", b""), ("a.jpg", b""), ("a.cls", b"1")], "needs one image"),
        ([("notes.txt", b"")], "hold no images"),
    ],
)
def test_a_sample_without_an_image_and_a_label_is_named(tmp_path, members, message):
    with pytest.raises(UserError, match=message):
        opened("webdataset", save_tar(tmp_path / "a.tar", members))


@pytest.mark.parametrize(
    ("name", "mode", "cure"),
    [("a.tar.gz", "w:gz", "gunzip"), ("a.tar", "w:bz2", "bunzip2"), ("a.tar.xz", "w:xz", "unxz")],
)
def test_compressed_shards_are_refused_with_the_cure(tmp_path, name, mode, cure):
    save_tar(tmp_path / name, as_timm(0), mode)
    with pytest.raises(UserError, match=f"{name} is compressed.*{cure}"):
        opened("webdataset", tmp_path)
    save_tar(tmp_path / "a.tar", as_timm(0))
    assert len(opened("webdataset", tmp_path)) == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, second: os.truncate(path, second),
        lambda path, second: os.truncate(path, second + 100),
        lambda path, second: os.truncate(path, second + 2000),
        lambda path, second: os.truncate(path, 0),
        lambda path, second: flip_byte(path, second + 3),
        lambda path, second: path.write_bytes(path.read_bytes()[:second].ljust(20480, b"\0") + b"more"),
        lambda path, second: path.write_text("version https://git-lfs.github.com/spec/v1"),
    ],
)
def test_a_shard_that_is_cut_short_or_damaged_is_named(tmp_path, spoil):
    path = save_tar(tmp_path / "a.tar", [*as_timm(0), *as_timm(1)])
    with tarfile.open(path) as archive:
        second = archive.getmembers()[3].offset
    spoil(path, second)
    with pytest.raises(UserError, match=r"a\.tar is cut short"):
        opened("webdataset", path)


def test_an_unreadable_image_is_named_with_its_shard(tmp_path, warned):
    path = save_tar(tmp_path / "a.tar", [*as_timm(0), ("bad.cls", b"0"), ("bad.jpg", b"?")])
    (good, replaced), _ = read_all(opened("webdataset", path))
    assert np.array_equal(replaced, good)
    assert f"bad.jpg in {path}" in warned()[0]


def captioned_members():
    """As img2dataset writes them. The last image has no caption."""
    for number, size in enumerate([(30, 60), (40, 40), (60, 30)]):
        random_image(number, size).save(image := io.BytesIO(), "PNG")
        yield from [(f"{number}.png", image.getvalue()), (f"{number}.json", b'{"width": 1}')]
        if number < 2:
            yield f"{number}.txt", f"\ufeff 🦊 {number}\r\n".encode()


@pytest.mark.parametrize("buckets", [False, True])
def test_shards_with_captions_read_as_the_same_files_in_a_folder(tmp_path, buckets, warned):
    (folder := tmp_path / "plain").mkdir()
    for name, content in captioned_members():
        (folder / name).write_bytes(content)
    shard = save_tar(tmp_path / "a.tar", captioned_members())

    source = opened_for("text", "webdataset", shard, buckets=buckets)

    assert warned() == [f"1 image(s) have no .txt file and so an empty caption, such as 2.png in {shard}."]
    assert [source.caption(index) for index in range(3)] == ["🦊 0", "🦊 1", ""]
    assert len(set(source.bucket_of.tolist())) == (3 if buckets else 1)
    twin = opened_for("text", "captioned_folder", folder, buckets=buckets)
    assert_same_captioned(source, twin)


def test_the_fingerprint_of_shards_follows_their_captions(tmp_path):
    shards = [
        save_tar(tmp_path / f"{number}.tar", [("a.png", png(0)), ("a.txt", caption)])
        for number, caption in enumerate([b"fox", b"fox", b"owl"])
    ]
    first, moved, edited = (opened_for("text", "webdataset", shard).fingerprint for shard in shards)
    assert first == moved != edited


def test_the_model_decides_what_shards_must_hold(tmp_path):
    labelled = settle(save_shards(tmp_path / "labelled"))
    captioned = settle(save_tar(tmp_path / "a.tar", captioned_members()))
    with pytest.raises(UserError, match=r"conditioned on captions, but .* have none.* data\.prompt"):
        opened_for("text", "webdataset", labelled)
    assert opened_for("text", "webdataset", labelled, prompt="sks").read(0, View()).captions == ["sks"]
    with pytest.raises(UserError, match='under "label"'):
        opened_for("label", "webdataset", captioned)
    with pytest.raises(UserError, match=r"data\.prompt does not apply"):
        opened_for("label", "webdataset", labelled, prompt="sks")

    bare = opened_for("none", "webdataset", captioned).read(0, View())
    assert (bare.label, bare.captions) == (None, ())
    assert (
        opened_for("none", "webdataset", labelled).fingerprint == opened("webdataset", labelled).fingerprint
    )


def test_a_run_on_shards_resumes_exactly_after_they_moved(tmp_path):
    def train(run, kind, path, steps):
        finish(tmp_path / run, f"data.kind={kind}", f"data.path={path}", f"train.steps={steps}", ranks=1)

    train("whole", "folder", save_images(tmp_path / "images", 12), 2)
    train("resumed", "webdataset", save_shards(tmp_path / "shards"), 1)
    train("resumed", "webdataset", (tmp_path / "shards").rename(tmp_path / "moved"), 2)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
