import gzip
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from moediff.data.config import DataConfig
from moediff.data.grids import make_grid
from moediff.data.images import center_crop, image_to_sample, samples_to_bytes
from moediff.data.source import ModelInput, View, open_source
from moediff.errors import UserError
from tests.support.upstream import VECTORS

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2], dtype=np.uint8)


def source(kind, path=None, shape=(1, 8, 8)):
    return open_source(DataConfig(kind=kind, path=path and str(path)), ModelInput(shape, num_classes=7))


def as_bytes(data):
    return samples_to_bytes(np.stack([data.read(index, View()).values for index in range(len(data))]))[..., 0]


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    for index, pixels in enumerate(PIXELS):
        directory = tmp_path / "clean" / ["ant", "bee", "ëmu"][index // 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.{'PNG' if index else 'bmp'}")
    return tmp_path / "clean"


@pytest.mark.parametrize(("name", "size"), [("wide", 8), ("tall", 16)])
def test_crop_equals_adm(name, size, tmp_path):
    vectors = load_file(VECTORS / "objectives.safetensors")
    cropped = center_crop(Image.fromarray(vectors[f"crop/{name}/input"]), size)
    assert np.array_equal(cropped, vectors[f"crop/{name}/output"])

    (tmp_path / "class").mkdir()
    Image.fromarray(vectors[f"crop/{name}/input"]).save(tmp_path / "class/image.png")
    data = source("folder", tmp_path, (3, size, size))
    expected = (vectors[f"crop/{name}/output"].transpose(2, 0, 1) / 255 - 0.5) / 0.5
    np.testing.assert_allclose(data.read(0, View()).values, expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose(
        data.read(0, View(mirrored=True)).values, expected[..., ::-1], rtol=0, atol=1e-6
    )


def test_folder_ignores_stray_files_and_may_move(folder, tmp_path):
    messy = shutil.copytree(folder, tmp_path / "messy")
    (messy / ".ipynb_checkpoints").mkdir()
    for stray in (".DS_Store", "notes.txt", "ant/._0.png", "bee/Thumbs.db"):
        (messy / stray).write_text("not an image")

    data = source("folder", messy)

    assert np.array_equal(as_bytes(data), PIXELS)
    assert [data.read(index, View()).label for index in range(6)] == [0, 0, 1, 1, 2, 2]
    assert (data.num_classes, data.fingerprint) == (3, source("folder", folder).fingerprint)
    assert data.class_names == ["ant", "bee", "ëmu"]
    (messy / "ant/0.bmp").unlink()
    assert source("folder", messy).fingerprint != data.fingerprint


@pytest.mark.parametrize("form", ["RGB", "RGBA", "P", "LA", "16-bit", "rotated"])
def test_an_image_reads_the_same_however_it_was_saved(form, tmp_path):
    image, path, exif = Image.fromarray(PIXELS[0]), tmp_path / "image.png", Image.Exif()
    if form == "rotated":
        exif[0x0112] = 6
        image.rotate(90).save(path, exif=exif)
    else:
        (
            Image.fromarray(PIXELS[0].astype(np.uint16) * 257) if form == "16-bit" else image.convert(form)
        ).save(path)
    with Image.open(path) as saved:
        assert np.array_equal(image_to_sample(saved, (3, 8, 8)), image_to_sample(image, (3, 8, 8)))


def test_folder_mistakes_are_named(folder):
    with pytest.raises(UserError, match="has images but no class folders"):
        source("folder", folder / "ant")
    with pytest.raises(UserError, match="1 for grey or 3 for colour"):
        source("folder", folder, shape=(4, 8, 8))
    (folder / "cat").mkdir()
    with pytest.raises(UserError, match="cat has no images"):
        source("folder", folder)
    (folder / "cat").rmdir()
    (folder / "cat").symlink_to("unmounted")
    with pytest.raises(UserError, match="cat is a broken link"):
        source("folder", folder)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
@pytest.mark.parametrize("separator", "-.")
def test_idx_files(tmp_path, suffix, pack, separator):
    images = tmp_path / f"train-images{separator}idx3-ubyte{suffix}"
    images.write_bytes(pack(idx_bytes(PIXELS)))
    (tmp_path / f"train-labels{separator}idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(LABELS)))
    for path in (tmp_path, images):
        data = source("idx", path)
        assert np.array_equal(as_bytes(data), PIXELS)
        assert [data.read(index, View()).label for index in range(6)] == LABELS.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found</html>", "not an IDX file"),
        (idx_bytes(PIXELS)[:-1], "does not hold the 384 values"),
        (gzip.compress(idx_bytes(PIXELS))[:-20], "cut short"),
        (idx_bytes(PIXELS[:5]), "5 images, but .* 6 labels"),
        (struct.pack(">4B3I", 0, 0, 8, 3, 2**31, 28, 28), "may hold from 1 to"),
    ],
    ids=["web page", "truncated", "truncated gzip", "count", "huge"],
)
def test_damaged_idx_files_are_named(tmp_path, content, message):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx_bytes(LABELS))
    with pytest.raises(UserError, match=message):
        source("idx", tmp_path)


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist():
    data = source("idx", FASHION_MNIST, shape=(1, 28, 28))
    assert (len(data), data.num_classes) == (60_000, 10)
    assert [data.read(index, View()).label for index in range(5)] == [9, 0, 0, 3, 0]


@pytest.mark.parametrize(
    ("patch_size", "sizes"),
    [(2, [(44, 88), (88, 44)]), (None, [(64, 64), (64, 64)])],
    ids=["any size", "one size"],
)
def test_labelled_images_get_the_buckets_that_the_network_takes(tmp_path, warned, patch_size, sizes):
    for name, size in ("ant", (60, 30)), ("bee", (30, 60)):
        (tmp_path / name).mkdir()
        Image.new("L", size).save(tmp_path / name / "0.png")
    config = DataConfig(kind="folder", path=str(tmp_path), buckets=True)

    data = open_source(config, ModelInput((1, 64, 64), patch_size=patch_size))

    samples = [data.read(index, View()) for index in range(2)]
    assert [(sample.label, sample.values.shape[1:]) for sample in samples] == list(enumerate(sizes))
    has_one_bucket = patch_size is None
    assert any("there is one bucket" in line for line in warned()) == has_one_bucket
    assert (data.fingerprint == source("folder", tmp_path).fingerprint) == has_one_bucket


@pytest.mark.parametrize(("kind", "condition"), [("digits", "text"), ("captioned_digits", "label")])
def test_data_without_the_models_condition_are_refused(kind, condition):
    with pytest.raises(UserError, match=rf"data\.kind={kind} does not suit it. Set data\.kind to cache"):
        open_source(DataConfig(kind=kind), ModelInput((1, 8, 8), condition=condition))


def test_digits_and_synthetic_latents():
    digits, latents = source("digits"), source("synthetic", "not/read", shape=(4, 32, 32))
    assert (len(digits), digits.num_classes, as_bytes(digits).min(), as_bytes(digits).max()) == (
        1797,
        10,
        0,
        255,
    )
    latent = latents.read(9, View())
    assert (latent.values.shape, latent.label) == ((4, 32, 32), 2)
    assert digits.class_names is latents.class_names is None
    assert np.array_equal(latent.values, latents.read(9, View()).values)
    assert latent.values.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGB")])
def test_grid_keeps_each_class_in_its_columns(channels, mode):
    images = np.tile(np.arange(3, dtype=np.uint8)[:, None, None, None], (8, 8, 8, channels))
    grid = make_grid(images, num_classes=3)
    centres = np.asarray(grid.convert("L"))[30::58, 30::58]
    assert grid.mode == mode
    assert (centres[0].tolist(), centres[1, :6].tolist()) == ([0, 1, 2] * 6, [0, 1, 2] * 2)
