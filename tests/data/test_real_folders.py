import os
import struct
import unicodedata
import zlib
from itertools import islice

import numpy as np
import pytest
from PIL import Image, ImageOps

from moediff.data.source import View
from moediff.data.stream import ExampleStream, micro_batches
from moediff.errors import UserError
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.images import assert_same_samples, opened, png, random_image, read_all, save_images
from tests.support.runs import assert_same_run, finish, job, tiny_config


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def forms():
    """For each: the image that a viewer shows, the file's name, what is in it, and how it is saved."""
    colour, grey, palette = random_image(0), random_image(1).convert("L"), random_image(2).quantize(64)
    deep = np.asarray(grey).astype(np.uint16) * 257
    holed, on_white = random_image(3).convert("RGBA"), random_image(3)
    holed.paste((9, 9, 9, 0), (4, 4, 12, 12))
    on_white.paste("white", (4, 4, 12, 12))
    return [
        (colour, "UPPER.PNG", colour, {}),
        (grey, "grey.png", grey, {}),
        (grey, "grey alpha.png", grey.convert("LA"), {}),
        (colour, "cmyk.TIF", colour.convert("CMYK"), {}),
        (palette, "palette.png", palette, {}),
        (palette, "palette.Gif", palette, {}),
        (colour, "opaque.png", colour.convert("RGBA"), {}),
        (on_white, "holed.png", holed, {}),
        (grey, "16 bits.png", Image.fromarray(deep), {}),
        (grey, "16 bits.tiff", Image.fromarray(deep.astype(">u2")), {}),
        (colour, "turned.png", colour.rotate(90, expand=True), turned(6)),
        (colour, "turned.tiff", colour.rotate(-90, expand=True), turned(8)),
        (colour, "mirrored.webp", ImageOps.mirror(colour), turned(2) | {"lossless": True}),
        (colour, "猫 é.v2.bmp", colour, {}),
        (colour, os.fsdecode(b"latin-1 \xe9.png"), colour, {}),
        (colour, "a png after all.JPEG", colour, {"format": "PNG"}),
    ]


@pytest.fixture
def twins(tmp_path):
    clean, messy, elsewhere = tmp_path / "clean", tmp_path / "messy", tmp_path / "elsewhere"
    # Decomposed, as macOS spells it, the last name would sort before the second.
    names = ["bee", "fox", unicodedata.normalize("NFD", "ëmu")]
    for folder in [*(clean / name for name in "abc"), messy / names[1], messy / names[2], elsewhere / "bee"]:
        folder.mkdir(parents=True)
    (messy / "bee").symlink_to(elsewhere / "bee")
    for number, (shown, name, stored, options) in enumerate(forms()):
        shown.convert("RGB").save(clean / "abc"[number % 3] / f"{number:02d}.png")
        stored.save(messy / names[number % 3] / f"{number:02d} {name}", **options)
    link = messy / "fox/01 grey.png"
    link.symlink_to(link.rename(elsewhere / "target"))
    for folder in (
        ".ipynb_checkpoints",
        "__MACOSX/fox",
        "fox/.ipynb_checkpoints",
        "fox/@eaDir",
        "lost+found",
    ):
        (messy / folder).mkdir(parents=True)
        (messy / folder / "stray.png").write_bytes(png(9))
    (messy / "fox/album.jpg").mkdir()
    for stray in (".DS_Store", "labels.csv", "cover.jpg", "fox/._x.jpg", "fox/Thumbs.db", "fox/.DS_Store"):
        (messy / stray).write_text("not an image")
    return clean, messy


@pytest.mark.parametrize("channels", [1, 3])
def test_the_messy_folder_reads_as_its_clean_twin(twins, channels, warned):
    clean, messy = (opened("folder", root, (channels, 16, 16), max_unreadable=0) for root in twins)
    assert_same_samples(messy, clean)
    assert (len(messy), messy.class_names) == (16, ["bee", "fox", "ëmu"])
    root = twins[1]
    assert warned() == [
        f"Skipped 2 file(s) in {root}, such as {root}/cover.jpg. They are not in a class folder."
    ]


def test_the_messy_folder_trains_exactly_as_its_clean_twin(twins, tmp_path):
    settings = "data.kind=folder", "data.flip=true", "data.max_unreadable=0", "model.in_channels=3"
    for root, workers in zip(twins, (0, 1), strict=True):
        finish(root.with_suffix(".run"), f"data.path={root}", f"data.workers={workers}", *settings, ranks=1)
    assert_same_run(tmp_path / "messy.run", tmp_path / "clean.run")


@pytest.mark.parametrize("mode", ["CMYK", "L", "RGB"])
def test_jpegs_keep_their_colours_and_are_turned_upright(tmp_path, mode):
    shown = Image.new("RGB", (32, 32), (200, 40, 90))
    shown.paste((20, 160, 220), (0, 0, 16, 32))
    shown = shown.convert(mode)
    (tmp_path / "class").mkdir()
    shown.rotate(90).save(tmp_path / "class/0.JPG", quality=100, subsampling=0, **turned(6))
    shown.convert("RGB").save(tmp_path / "class/1.png")
    (jpeg, lossless), _ = read_all(opened("folder", tmp_path, max_unreadable=0))
    assert np.abs(jpeg - lossless).max() < 3 / 127.5


def announcing(width, height):
    """A PNG whose header gives this size. Decoding it would fail for lack of pixels, with other words."""
    content = png(0)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def sparse(path):
    os.truncate(path, 2**28 + 1)


def dangling(path):
    path.unlink()
    path.symlink_to("nowhere")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("<html>"), "it is no JPEG, PNG"),
        (lambda path: path.write_text(""), "it is empty"),
        (lambda path: path.write_bytes(png(4)[:700]), "truncated"),
        (lambda path: Image.new("F", (8, 8)).save(path, "TIFF"), "its 32-bit values"),
        (
            lambda path: path.write_bytes(announcing(9000, 9000)),
            "it is 9000×9000, and the limit is 67,108,864",
        ),
        (lambda path: path.write_bytes(announcing(10**5, 10**5)), "far too large"),
        (lambda path: path.write_bytes(announcing(10**6, 1)), "too narrow"),
        (sparse, "the limit is 256 MiB"),
        (dangling, "a broken link"),
    ],
)
def test_an_unreadable_image_is_named_once_and_replaced_from_its_class(tmp_path, warned, spoil, cause):
    values, labels = read_all(opened("folder", save_images(tmp_path, 12)))
    spoil(tmp_path / "bee/004.png")
    source = opened("folder", tmp_path)

    found, found_labels = read_all(source)

    assert np.array_equal(found_labels, labels)
    assert np.array_equal(np.delete(found, 4, axis=0), np.delete(values, 4, axis=0))
    assert any(np.array_equal(found[4], classmate) for classmate in values[5:8])
    assert np.array_equal(source.read(4, View(mirrored=True)).values, found[4, ..., ::-1])
    (warning,) = warned()
    assert str(tmp_path / "bee/004.png") in warning
    assert cause in warning
    with pytest.raises(UserError, match=r"004\.png(?s:.*)data\.max_unreadable allows 0"):
        opened("folder", tmp_path, max_unreadable=0).read(4, View())


def test_a_class_with_no_readable_image_borrows_another_with_its_label(tmp_path):
    values, _ = read_all(opened("folder", save_images(tmp_path, 3)))
    (tmp_path / "ant/000.png").write_text("")
    sample = opened("folder", tmp_path).read(0, View())
    assert sample.label != 0
    assert np.array_equal(sample.values, values[sample.label])


def test_a_file_that_vanishes_is_not_replaced(tmp_path):
    source = opened("folder", save_images(tmp_path, 12))
    (tmp_path / "ant/000.png").unlink()
    with pytest.raises(UserError, match=r"000\.png: No such file"):
        source.read(0, View())


def batches(root, workers, *overrides):
    config = tiny_config("unused", "dense", "data.kind=folder", f"data.path={root}", *overrides)
    stream = ExampleStream(DenoisingRecipe.from_config(config).examples, seed=0)
    loader = micro_batches(stream, first=0, size=15, stride=15, workers=workers, pin_memory=False)
    return np.concatenate([batch["data"] for batch in islice(loader, 2)])


def test_workers_replace_alike_report_to_their_rank_and_share_one_count(tmp_path, warned):
    for path in sorted(save_images(tmp_path, 30).glob("*/*"))[3::10]:
        path.write_text("")

    in_workers = batches(tmp_path, 2, "data.max_unreadable=0.1")

    assert sorted(warning.split(".png")[0][-3:] for warning in warned()) == ["003", "013", "023"]
    assert np.array_equal(in_workers, batches(tmp_path, 0, "data.max_unreadable=0.1"))
    with pytest.raises(UserError, match=r"3 unreadable of 30 files, and data\.max_unreadable allows 2"):
        batches(tmp_path, 2, "data.max_unreadable=0.06")


def test_any_rank_names_an_unreadable_image(tmp_path):
    root = save_images(tmp_path / "images", 12)
    (root / "bee/004.png").write_text("")
    settings = "data.kind=folder", f"data.path={root}", "data.workers=1", "train.steps=4"
    with job(tmp_path / "run", *settings) as started:
        started.expect(0, 0)
    for log in (*started.logs, tmp_path / "run/train.log"):
        assert log.read_text().count("004.png: it is empty") == 1
