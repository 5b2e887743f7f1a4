"""Data sets of separate files, a few of which may be bad."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import numpy as np

from moediff.data.source import Sample
from moediff.data.workers import warn
from moediff.errors import UserError, explain_os_errors, summary
from moediff.seeding import random_stream

MAX_FILE_BYTES = 2**28
CANDIDATES = 16  # Tried from the sample's own class, and then as many from all classes.

Found = TypeVar("Found")


class UnreadableError(UserError):
    """A file whose content is at fault, and which every rank would therefore fail on in the same way."""


@contextmanager
def decoding(name: object) -> Iterator[None]:
    """Blame the content for what goes wrong inside. Decoders fail on bad bytes with any kind of error."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).rstrip(".") if type(error) in (ValueError, OSError) else summary(error)
        raise UnreadableError(f"Cannot read {name}: {reason}.") from error


def check_file_size(name: object, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableError(
            f"Cannot read {name}: it has {size:,} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB."
        )


def read_file(path: Path) -> bytes:
    # A lack of rights or a failing disk may strike one host alone, so nothing is replaced for those.
    with explain_os_errors(f"read {path}"):
        try:
            with path.open("rb") as file:
                check_file_size(path, os.fstat(file.fileno()).st_size)
                return file.read()
        except FileNotFoundError:
            if path.is_symlink():
                raise UnreadableError(f"Cannot read {path}: it is a link that leads nowhere.") from None
            raise


class Substitutes:
    """Puts another sample in the place of an unreadable one. Which one depends on the data alone."""

    def __init__(self, labels: np.ndarray, max_unreadable: float, keeps_to_label: bool = False) -> None:
        self.labels, self.keeps_to_label = labels, keeps_to_label
        self.allowance = math.ceil(Fraction(str(max_unreadable)) * len(labels))
        # Shared with the workers forked later, so that they all add to one count.
        self._is_unreadable = np.frombuffer(mmap.mmap(-1, len(labels)), dtype=bool)
        self._named: set[int] = set()  # Not shared: another worker's batch may never be used.

    def read(self, index: int, read_exactly: Callable[[int], Found]) -> Found:
        """`read_exactly` may raise `UnreadableError`."""
        first_error = None
        for candidate in self._candidates(index):
            try:
                return read_exactly(candidate)
            except UnreadableError as error:
                first_error = first_error or error
                self._count(candidate, error)
        raise UserError(f"{first_error}\nNo file tried in its place could be read either. Mend the data.")

    def was_replaced(self, index: int) -> bool:
        return bool(self._is_unreadable[index])

    def check_share(self, unreadable: int, cause: str) -> None:
        if unreadable > self.allowance:
            raise UserError(
                f"{cause}\nThat makes {unreadable:,} unreadable of {len(self.labels):,} files, and "
                f"data.max_unreadable allows {self.allowance:,}. Put good files in their place, or raise it."
            )

    def _candidates(self, index: int) -> Iterator[int]:
        yield index
        random, count = random_stream(0, "replacement", int(index)), len(self.labels)
        classmates = np.flatnonzero(self.labels == self.labels[index])
        yield from random.permutation(classmates)[:CANDIDATES].tolist()
        if not self.keeps_to_label:
            yield from random.choice(count, min(CANDIDATES, count), replace=False).tolist()

    def _count(self, index: int, error: UnreadableError) -> None:
        self._is_unreadable[index] = True
        self.check_share(int(np.count_nonzero(self._is_unreadable)), str(error))
        if index not in self._named:
            self._named.add(index)
            warn(f"{error} Another sample takes its place.")


class FileSource(ABC):
    num_classes: int
    class_names: list[str] | None
    fingerprint: str

    def __init__(self, labels: np.ndarray, max_unreadable: float) -> None:
        self.labels, self.substitutes = labels, Substitutes(labels, max_unreadable)

    @abstractmethod
    def read_exactly(self, index: int, mirrored: bool) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """An image, or a latent's mean and deviation. May raise `UnreadableError`."""

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int, mirrored: bool) -> Sample:
        def labelled(candidate: int) -> Sample:
            found, label = self.read_exactly(candidate, mirrored), int(self.labels[candidate])
            return Sample(found[0], label, found[1]) if isinstance(found, tuple) else Sample(found, label)

        return self.substitutes.read(index, labelled)
