"""Telling unreadable files from failing disks, and replacing a few unreadable samples with others."""

import math
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import numpy as np

from moediff.data.workers import warn
from moediff.errors import UserError, explain_os_errors, summary
from moediff.seeding import random_stream

MAX_FILE_BYTES = 2**28
CANDIDATES = 16  # This many replacements are tried from the sample's group, then from all samples.

Found = TypeVar("Found")


class UnreadableError(UserError):
    """A file whose content is at fault, and which every rank would therefore fail on in the same way."""


@contextmanager
def decoding(name: object) -> Iterator[None]:
    """Turn errors inside the block into `UnreadableError`. Decoders raise any kind of error on bad bytes."""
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
    # A permission or disk error may affect one host alone, so it stops the job instead of replacing a sample.
    with explain_os_errors(f"read {path}"):
        try:
            with path.open("rb") as file:
                check_file_size(path, os.fstat(file.fileno()).st_size)
                return file.read()
        except FileNotFoundError:
            if path.is_symlink():
                raise UnreadableError(f"Cannot read {path}: it is a broken link.") from None
            raise


def read_at(shard: Path, offset: int, size: int) -> bytes:
    with explain_os_errors(f"read {shard}"):
        descriptor = os.open(shard, os.O_RDONLY)
        try:
            content = os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    if len(content) != size:
        raise UserError(f"{shard} has been cut short since this job began. Restore it.")
    return content


class Substitutes:
    """Puts another sample in the place of an unreadable one. Which one depends on the data alone."""

    def __init__(self, groups: np.ndarray, max_unreadable: float, stays_in_group: bool = False) -> None:
        """`groups` holds each sample's class or bucket. A replacement from the same group is preferred."""
        self.groups, self.stays_in_group = groups, stays_in_group
        self.allowance = math.ceil(Fraction(str(max_unreadable)) * len(groups))
        # Shared with the workers forked later, so that they all add to one count.
        self._is_unreadable = np.frombuffer(mmap.mmap(-1, len(groups)), dtype=bool)
        self._named: set[int] = set()  # Each worker warns by itself, as another's batch may never be used.

    def read(self, index: int, read_exactly: Callable[[int], Found]) -> Found:
        """`read_exactly` may raise `UnreadableError`."""
        first_error = None
        for candidate in self._candidates(index):
            try:
                return read_exactly(candidate)
            except UnreadableError as error:
                first_error = first_error or error
                self._count(candidate, error)
        raise UserError(f"{first_error}\nNo file tried in its place could be read either. Fix the data.")

    def was_replaced(self, index: int) -> bool:
        return bool(self._is_unreadable[index])

    def check_share(self, unreadable: int, cause: str) -> None:
        if unreadable > self.allowance:
            raise UserError(
                f"{cause}\nThat makes {unreadable:,} unreadable of {len(self.groups):,} files, and "
                f"data.max_unreadable allows {self.allowance:,}. Put good files in their place, or raise it."
            )

    def _candidates(self, index: int) -> Iterator[int]:
        yield index
        random, count = random_stream(0, "replacement", int(index)), len(self.groups)
        same_group = np.flatnonzero(self.groups == self.groups[index])
        yield from random.permutation(same_group)[:CANDIDATES].tolist()
        if not self.stays_in_group:
            yield from random.choice(count, min(CANDIDATES, count), replace=False).tolist()

    def _count(self, index: int, error: UnreadableError) -> None:
        self._is_unreadable[index] = True
        self.check_share(int(np.count_nonzero(self._is_unreadable)), str(error))
        if index not in self._named:
            self._named.add(index)
            warn(f"{error} Another sample takes its place.")
