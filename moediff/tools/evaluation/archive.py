"""ADM's npz files: images in `arr_0`, read a batch at a time, and perhaps Inception statistics."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from moediff.data.files.npy import Header, read_header
from moediff.errors import UserError, explain_os_errors, summary

IMAGES = "arr_0"


class Archive:
    """An npz file, of which nothing is ever unpickled.

    Without `arr_0`, its length is 0 and its shape None.
    """

    modified = 0  # The fingerprint covers all the content, so the file's time does not matter.

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as archive:
            self.names = [name.removesuffix(".npy") for name in archive.namelist()]
            self.fingerprint = str([entry.CRC for entry in archive.infolist()])
        self.shape: tuple[int, int, int] | None
        self.count, self.shape = self._describe_images() if IMAGES in self.names else (0, None)

    def __len__(self) -> int:
        return self.count

    def batches(self, size: int, part: int = 0, parts: int = 1) -> Iterator[np.ndarray]:
        """Yield every `parts`-th batch from number `part` on, as uint8 [B, H, W, C].

        The zip file's checksum is verified as the last batch is read.
        """
        assert self.shape is not None
        with self._array(IMAGES) as (_, file):
            for start in range(0, self.count, size):
                raw = file.read(min(size, self.count - start) * math.prod(self.shape))
                if start // size % parts == part:
                    yield np.frombuffer(raw, np.uint8).reshape(-1, *self.shape)

    def statistics(self, suffix: str, width: int) -> tuple[np.ndarray, np.ndarray] | None:
        """`mu` and `sigma` with this suffix, if either is there."""
        mean, covariance = f"mu{suffix}", f"sigma{suffix}"
        if mean not in self.names and covariance not in self.names:
            return None
        return self._floats(mean, (width,)), self._floats(covariance, (width, width))

    def _describe_images(self) -> tuple[int, tuple[int, int, int]]:
        with self._array(IMAGES) as (header, _):
            shape = (*header.shape, 1) if len(header.shape) == 3 else header.shape
        if header.dtype != np.uint8 or len(shape) != 4 or shape[3] not in (1, 3) or 0 in shape[1:]:
            raise UserError(
                f"{IMAGES} in {self.path} is {header.dtype} {list(header.shape)}.\n"
                "Save images as uint8 [N, height, width, 1 or 3]; latents must be decoded first."
            )
        if header.fortran_order:
            raise UserError(
                f"{IMAGES} in {self.path} is in Fortran order, which cannot be read in batches.\n"
                "Save it again after numpy.ascontiguousarray."
            )
        return shape[0], (shape[1], shape[2], shape[3])

    def _floats(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        cure = "Give a reference with ADM's Inception statistics, or with images alone."
        if name not in self.names:
            raise UserError(f"{self.path} holds statistics, but not {name}.\n{cure}")
        with self._array(name) as (header, file):
            if header.dtype.kind != "f" or header.shape != shape:
                raise UserError(
                    f"{name} in {self.path} is {header.dtype} {list(header.shape)}, "
                    f"not floats {list(shape)}.\n{cure}"
                )
            # A covariance is symmetric, so Fortran order reads the same.
            values = np.frombuffer(file.read(), header.dtype).reshape(shape).astype(np.float64)
        if not np.isfinite(values).all():
            raise UserError(f"{name} in {self.path} has values that are not finite.\n{cure}")
        return values

    @contextmanager
    def _array(self, name: str) -> Iterator[tuple[Header, IO[bytes]]]:
        with self._opened() as archive, archive.open(f"{name}.npy") as file:
            header = read_header(file)
            size = archive.getinfo(f"{name}.npy").file_size - file.tell()
            if not header.dtype.hasobject and size != math.prod(header.shape) * header.dtype.itemsize:
                raise ValueError(f"{name} has {size} bytes for {header.dtype} {list(header.shape)}")
            yield header, file

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with explain_os_errors(f"read {self.path}"), zipfile.ZipFile(self.path) as archive:
                yield archive
        except UserError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{self.path} is not a whole npz file. {summary(error)}.\n"
                "Copy it again, or make it with numpy.savez."
            ) from error
