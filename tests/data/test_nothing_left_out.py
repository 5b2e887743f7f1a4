"""Every image that Pillow reads is trained on, every other file is counted, and lists mean what they show."""

import csv
import io
import re
import shlex

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from moediff.data.config import DataConfig
from moediff.data.formats.metadata import list_metadata
from moediff.data.source import ModelInput, open_source
from moediff.errors import UserError
from moediff.recipes.registry import load_recipe_config
from moediff.tools.evaluation.image_folder import Folder
from tests.support.images import opened, opened_for, png, read_all, save_tar, settle
from tests.support.text import pixart_recipe, save_captioned_folder, save_tiny_pixart

COLOUR = (200, 100, 40)


def encoded(image_format, **options):
    Image.new("RGB", (16, 16), COLOUR).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def images():
    workflow = PngInfo()
    workflow.add_text("workflow", "x" * 2**21, zip=True)
    formats = {"jfif": "JPEG", "pjpeg": "JPEG", "JPE": "JPEG", "avif": "AVIF", "jp2": "JPEG2000"}
    formats |= {"ppm": "PPM", "tga": "TGA", "qoi": "QOI", "jpg": "AVIF"}
    return {f"{suffix.lower()}.{suffix}": encoded(name) for suffix, name in formats.items()} | {
        "text.png": encoded("PNG", pnginfo=workflow),
        "profile.png": encoded("PNG", icc_profile=bytes(2**21)),
    }


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def skipped(monkeypatch):
    """The count, the example's name and the reason of each line."""
    lines = []

    def note(message):
        count, example, reason = re.match(r"Skipped (\d+) .* such as (.*?)\. They (.*)\.$", message).groups()
        lines.append((int(count), example.rpartition("/")[2], reason))

    monkeypatch.setattr("moediff.data.files.skipped.warn_once", note)
    return lines


def test_what_pillow_reads_is_read_in_every_kind_of_data(tmp_path, skipped):
    files = images()
    folder = save(tmp_path / "images/ant", files)
    pairs = [
        [(f"{n}.{name.partition('.')[2]}", files[name]), (f"{n}.cls", b"0")] for n, name in enumerate(files)
    ]
    shard = save_tar(tmp_path / "0.tar", [member for pair in pairs for member in pair])
    for kind, path in ("folder", folder.parent), ("webdataset", shard):
        values = read_all(opened(kind, path, max_unreadable=0))[0]
        assert 127.5 * (values.mean(axis=(2, 3)) + 1) == pytest.approx(
            np.tile(COLOUR, (len(files), 1)), abs=3
        )
    assert len(opened_for("text", "captioned_folder", folder)) == len(files)
    assert len(Folder(folder)) == len(files)
    assert skipped == []


def test_a_16_bit_pgm_is_scaled_and_postscript_is_never_run(tmp_path):
    save(tmp_path / "deep/ant", {"0.pgm": b"P5 16 16 65535\n" + b"\x80\x00" * 256})
    assert read_all(opened("folder", tmp_path / "deep"))[0] == pytest.approx(128 / 127.5 - 1, abs=1e-6)
    save(tmp_path / "script/ant", {"0.png": encoded("EPS")})
    with pytest.raises(UserError, match="nor any that Pillow reads"):
        read_all(opened("folder", tmp_path / "script", max_unreadable=0))


def test_class_folders_count_what_they_skip_also_from_a_stored_index(tmp_path, skipped):
    others = ["ant/a.heic", "ant/b.heic", "ant/more/c.png", "ant/more/still/d.png", "e.png", "ant/.DS_Store"]
    root = settle(save(tmp_path / "images", dict.fromkeys(["ant/0.png", *others], png(0))))
    for _ in range(2):
        assert len(opened("folder", root, subfolders=False)) == 1
    assert skipped == 2 * [
        (2, "a.heic", "do not have the suffix of any image format"),
        (2, "c.png", "are in a subfolder, which is not read"),
        (1, "e.png", "are not in a class folder"),
    ]


def test_shards_count_what_they_skip(tmp_path, skipped):
    members = {"0.png": png(0), "0.cls": b"0", "0.pgm": png(1), "1.heic": b"?", "1.json": b"{}"}
    save_tar(tmp_path / "shards/0.tar", members.items())
    save_tar(tmp_path / "shards/more/1.tar", members.items())
    assert len(opened("webdataset", tmp_path / "shards")) == 1
    assert [line[:2] for line in skipped] == [(1, "0.pgm"), (2, "1.heic"), (1, "1.tar")]


def test_a_captioned_folder_counts_what_it_skips_and_its_hint_reads_more(tmp_path, skipped):
    names = ["0.png", "0.txt", "1.heic", "1.txt", "007, it's/2.png", "007, it's/2.txt"]
    save(tmp_path, dict.fromkeys(names, b"a fox"))
    overrides = ["data.kind=captioned_folder", f"data.path={tmp_path}", "data.subfolders=false"]

    def count():
        data = load_recipe_config("pixart_digits", overrides, print).data
        return len(open_source(data, ModelInput((3, 8, 8), condition="text")))

    assert count() == 1
    assert [line[:2] for line in skipped] == [(1, "1.heic"), (1, "1.txt"), (2, "2.png")]
    overrides += shlex.split(skipped[2][2].partition("as in ")[2])
    assert count() == 2


def listed(tmp_path, text, **settings):
    (tmp_path / "metadata.csv").write_bytes(text.encode())
    catalog = list_metadata(tmp_path, DataConfig(kind="metadata", path=".", **settings))
    return [catalog[number].captions[0] for number in range(len(catalog))]


def test_a_list_counts_the_images_that_it_lacks(tmp_path, skipped):
    save(tmp_path, dict.fromkeys(["all/0.png", "all/1.png", "more/2.jfif"], png(0)))
    assert listed(tmp_path, "file_name,text\nall/0.png,a fox\n") == ["a fox"]
    assert skipped == [(2, "1.png", "are images that metadata.csv does not list")]


CAPTION_LISTS = [
    ['"Starry Night, cut short', "snow", 'a TV of 40"'],
    ['"Starry Night" by van Gogh', "snow"],
    ['"Starry Night"', "snow"],
    ['"Yes, and no"', 'a 12" record'],
    ['"never closed', "snow"],
    ['"', '""', '"'],
    ["a, b", "c; d"],
]


@pytest.mark.parametrize("delimiter", ["\t", "|"])
@pytest.mark.parametrize("captions", CAPTION_LISTS)
def test_a_list_that_a_script_has_joined_keeps_its_quotes(tmp_path, captions, delimiter):
    rows = [("file_name", "text"), *((f"{n}.png", caption) for n, caption in enumerate(captions))]
    assert listed(tmp_path, "\n".join(map(delimiter.join, rows))) == captions


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("captions", [*CAPTION_LISTS, ["two\nlines", "a\ttab"]])
def test_a_list_that_a_spreadsheet_has_quoted_loses_those_quotes(tmp_path, captions, delimiter, quoting):
    rows = [("file_name", "text"), *((f"{n}.png", caption) for n, caption in enumerate(captions))]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows)
    assert listed(tmp_path, text.getvalue()) == captions


def test_typed_commas_with_spaces_and_a_quote_that_swallows_rows(tmp_path):
    assert listed(tmp_path, 'file_name, text\n0.png, "a fox, red"\n1.png, "snow"') == ["a fox, red", "snow"]
    with pytest.raises(UserError, match="line 2, opens a quote that runs on into the next row"):
        listed(tmp_path, 'file_name,text\n0.png,"cut short\n1.png,snow\n2.png,a TV of 40"\n')


def test_the_log_says_which_batches_repeat_samples(tmp_path):
    base = save_tiny_pixart(tmp_path / "base")
    save_captioned_folder(tmp_path / "images", 8, sizes=[(16, 16)] * 7 + [(16, 48)])

    def repeats(*overrides):
        paths = f"init_from={base}", f"data.path={tmp_path / 'images'}", f"output_dir={tmp_path / 'run'}"
        return [line for line in pixart_recipe(*paths, *overrides).describe() if "repeat" in line]

    assert repeats("data.buckets=false") == []
    assert "smaller than a batch of 16" in repeats("data.buckets=false", "train.global_batch_size=16")[0]
    (line,) = repeats()
    assert line.startswith("1 bucket(s) with 1 sample(s) in all are smaller than a batch of 4")
