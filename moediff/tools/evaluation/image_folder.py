"""A folder of images, flat or in class folders."""

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from PIL import Image

from moediff.console import progress_bar
from moediff.data.files.listing import files_in, visible_entries
from moediff.data.files.skipped import SkippedFiles
from moediff.data.image_formats import image_formats
from moediff.data.images import image_to_sample, open_image, samples_to_bytes
from moediff.distributed.once_per_host import once_per_host
from moediff.errors import UserError, explain_os_errors
from moediff.tools.evaluation.data_images import PROBES, fixed_sample


class Folder:
    """Images are resized to the square `shape` [H, W, C] with ADM's centre crop.

    `shape` starts as the images' own shape, or None if their shorter sides differ.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = _list_images(path)
        shape = json.loads(once_per_host(f"image shape of {path}", lambda: json.dumps(self._own_shape())))
        self.shape: tuple[int, int, int] | None = shape and tuple(shape)

    def __len__(self) -> int:
        return len(self.files)

    @property
    def fingerprint(self) -> str:
        """A checksum of the files' names and sizes, and of a few whole files. A copy shares it."""
        return self._listing[0]

    @property
    def modified(self) -> int:
        """The sum of the files' times, which also tells of a new image of the same size."""
        return self._listing[1]

    @cached_property
    def _listing(self) -> tuple[str, int]:
        fingerprint, times = once_per_host(f"listing of {self.path}", self._describe_files).split()
        return fingerprint, int(times)

    def _describe_files(self) -> str:
        digest, times = hashlib.sha256(), 0
        with explain_os_errors(f"read {self.path}"):
            for file in map(Path, self.files):
                status = file.stat()
                digest.update(ascii((str(file.relative_to(self.path)), status.st_size)).encode())
                times += status.st_mtime_ns
            for index in fixed_sample(len(self), PROBES):
                digest.update(Path(self.files[index]).read_bytes())
        return f"{digest.hexdigest()} {times}"

    def batches(self, size: int, part: int = 0, parts: int = 1) -> Iterator[np.ndarray]:
        """Like `Archive.batches`. Threads decode the next batch while this one is in use."""
        first, stride = part * size, parts * size
        with ThreadPoolExecutor() as threads:
            coming = threads.map(self._read, self.files[first : first + size])
            for start in range(first + stride, len(self) + stride, stride):
                ready, coming = coming, threads.map(self._read, self.files[start : start + size])
                yield samples_to_bytes(np.stack(list(ready)))

    def _read(self, file: str) -> np.ndarray:
        assert self.shape is not None
        height, width, channels = self.shape
        with _opened(file) as image:
            return image_to_sample(image, (channels, height, width))

    def _own_shape(self) -> tuple[int, int, int] | None:
        """The images' common shape. Reading every header also finds broken files before scoring starts."""
        sides, is_grey = set(), True
        with progress_bar("header") as bar:
            for file in bar.track(self.files, description=str(self.path)):
                with _opened(file) as image:
                    sides.add(min(image.size))
                    is_grey &= Image.getmodebase(image.mode) == "L"
        return (min(sides), min(sides), 1 if is_grey else 3) if len(sides) == 1 else None


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in visible_entries(folder) if entry.is_dir()]


def _list_images(folder: Path) -> list[str]:
    skipped, suffixes, flat = SkippedFiles(), image_formats().suffixes, []
    for entry in visible_entries(folder):
        if entry.name.lower().endswith(suffixes) and not entry.is_dir():
            flat.append(entry.path)
        elif not entry.is_dir():
            skipped.add_by_suffix(entry.path)
    listed = ([str(each / name) for name in files_in(each, suffixes, skipped)] for each in subfolders(folder))
    classes = list(filter(None, listed))
    if flat and classes:
        raise UserError(
            f"{folder} has images both of its own and in folders, such as {flat[0]} and {classes[0][0]}.\n"
            "Move away those that do not belong, or name the inner folder."
        )
    if not flat and not classes:
        raise UserError(
            f"{folder} has no samples.npz and no images, flat or in class folders.\n"
            "Give an npz file, or a folder with images such as .png or .jpg files."
        )
    skipped.report(folder)
    # Classes are interleaved, because the Inception Score is far too low on chunks with few classes.
    return flat or [file for file in chain.from_iterable(zip_longest(*classes)) if file is not None]


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    try:
        with open_image(Path(file)) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {file}: {error}\nReplace or remove the file.") from error
