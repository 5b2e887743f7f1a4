"""`data.kind=idx`: IDX files, the format of MNIST and Fashion-MNIST."""

import glob
import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from moediff.data.config import DataConfig
from moediff.data.listed_source import ArraySource
from moediff.data.source import ModelInput, existing_path
from moediff.errors import UserError, explain_os_errors

MAX_BYTES = 2**32
UNSIGNED_BYTE = 0x08


class IdxSource(ArraySource):
    def __init__(self, config: DataConfig, model: ModelInput, path: Path | None = None) -> None:
        super().__init__(config, model, *_read_pair(path or existing_path(config)))

    @classmethod
    def test_split(cls, config: DataConfig, model: ModelInput) -> "IdxSource":
        return cls(config, model, _test_images(existing_path(config)))


def _read_pair(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The images and their labels. `path` is a file of images, or the folder of the training set."""
    images_file = _find(path, "*train-images[-.]idx3-ubyte") if path.is_dir() else path
    prefix, found, _ = images_file.name.rpartition("images")
    if not found:
        raise UserError(
            f"data.path should be a file like train-images-idx3-ubyte, or its folder, not {path}."
        )
    labels_file = _find(images_file.parent, f"{prefix}labels[-.]idx1-ubyte")
    images, labels = read_idx(images_file, dimensions=3), read_idx(labels_file, dimensions=1)
    if len(images) != len(labels):
        raise UserError(
            f"{images_file} has {len(images)} images, but {labels_file} has {len(labels)} labels."
        )
    return images, labels


def _test_images(path: Path) -> Path:
    """The test set beside the training set that `path` gives. MNIST calls it t10k, and EMNIST test."""
    training = _find(path, "*train-images[-.]idx3-ubyte") if path.is_dir() else path
    prefix, found, _ = glob.escape(training.name).rpartition("train-images")
    if not found:
        raise UserError(f"{path} is not a train-images file. Give the training set, or its folder.")
    word = "test" if any(training.parent.glob(f"{prefix}test-images*")) else "t10k"
    return _find(training.parent, f"{prefix}{word}-images[-.]idx3-ubyte")


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    with explain_os_errors(f"read {path}"), path.open("rb") as raw:
        # Browsers unpack downloads without renaming them, so the content decides and not the name.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            if file.read(4) != bytes([0, 0, UNSIGNED_BYTE, dimensions]):
                raise UserError(
                    f"{path} is not an IDX file of unsigned bytes with {dimensions} dimension(s)."
                )
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
                raise UserError(
                    f"{path} announces {size:,} values; an IDX file may hold from 1 to {MAX_BYTES:,}."
                )
            values = file.read(size + 1)
        except (EOFError, struct.error, zlib.error) as error:
            raise UserError(f"{path} is cut short or damaged. Download it again.") from error
    if len(values) != size:
        raise UserError(
            f"{path} does not hold the {size:,} values that its header announces. Download it again."
        )
    return np.frombuffer(values, dtype=np.uint8).reshape(shape)


def _find(folder: Path, pattern: str) -> Path:
    for suffix in ("", ".gz"):
        files = sorted(
            file for file in folder.glob(pattern + suffix) if file.is_file() and file.name[0] != "."
        )
        if len(files) > 1:
            names = ", ".join(file.name for file in files)
            raise UserError(
                f"{folder} holds several data sets ({names}). Point data.path at one file of images."
            )
        if files:
            return files[0]
    raise UserError(
        f"{folder} has no file named {pattern.lstrip('*').replace('[-.]', '-')}, with or without .gz."
    )
