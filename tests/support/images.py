"""Small data sets on disk, and reading them whole."""

import io
import os
import tarfile

import numpy as np
from PIL import Image

from moediff.data.config import DataConfig
from moediff.data.source import ModelInput, View, open_source

CLASSES = ["ant", "bee", "ëmu"]


def random_image(seed, size=(20, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8))


def png(seed):
    random_image(seed).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def save_images(root, count, first_seed=0):
    """Image n is `<class>/<n>.png`, and sample n of the folder."""
    for number in range(count):
        (folder := root / CLASSES[number * len(CLASSES) // count]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number:03d}.png").write_bytes(png(first_seed + number))
    return root


def save_tar(path, members, mode="w", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def settle(root):
    """Date everything back, as if it had not been written a moment ago."""
    for path in (root, *root.rglob("*")):
        os.utime(path, (1e9, 1e9))
    return root


def opened(kind, path, shape=(3, 16, 16), vae=None, **settings):
    return open_source(DataConfig(kind=kind, path=str(path), **settings), ModelInput(shape, vae))


def opened_for(condition, kind, path, side=64, **keys):
    model = ModelInput((3, side, side), condition=condition, patch_size=2)
    return open_source(DataConfig(kind=kind, path=str(path), **keys), model)


def assert_same_captioned(source, other):
    assert source.bucket_of.tolist() == other.bucket_of.tolist()
    for index in range(len(source)):
        np.testing.assert_equal(*(tuple(one.read(index, View(True, (0.3, 0.9)))) for one in (source, other)))


def read_all(source, mirrored=False):
    """The values, the labels and, for latents, the stds."""
    samples = (source.read(index, View(mirrored)) for index in range(len(source)))
    columns = zip(*((sample.values, sample.label, sample.std) for sample in samples), strict=True)
    return [np.array(column) for column in columns if column[0] is not None]


def assert_same_samples(source, other):
    for mirrored in (False, True):
        np.testing.assert_equal(read_all(source, mirrored), read_all(other, mirrored))


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
