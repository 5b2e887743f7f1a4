"""Reading a little of each of very many files at the start, on file systems that are slow to answer."""

import hashlib
import json
import logging
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from moediff.data.files.index import Index, stored_index

logger = logging.getLogger(__name__)

MANY = 1000  # Fewer files are read without a log message, and without an index.
THREADS = 32
FILES_IN_A_TASK = 64
SECONDS_BETWEEN_REPORTS = 30

Item = TypeVar("Item")
Found = TypeVar("Found")


def read_each(what: str, files: Sequence[Path], read: Callable[[int], Any]) -> list[Any]:
    """`read(n)` for each `files[n]`. Results are stored until a file changes, but a None is read again.

    Editing a file does not change its folder's modification time, so every file's own time is checked.
    """
    if len(files) < MANY:
        return _in_threads(f"Reading {what}", read, range(len(files)))
    stamps = _in_threads(f"Looking for changed {what}", _stamp, files)
    digest = hashlib.sha256(what.encode())
    for file, stamp in zip(files, stamps, strict=True):
        digest.update(json.dumps([str(file.absolute()), stamp]).encode())

    def build() -> Index:
        text = json.dumps(_in_threads(f"Reading {what}", read, range(len(files))))
        return {"json": np.frombuffer(text.encode(), dtype=np.uint8)}

    newest = max(range(len(files)), key=stamps.__getitem__)  # No index is stored while it is very new.
    index = stored_index(digest.hexdigest(), [files[newest]] if stamps[newest] else [], build)
    found = json.loads(index["json"].tobytes())
    failed = [number for number, one in enumerate(found) if one is None]
    for number, one in zip(failed, _in_threads(f"Trying {what} again", read, failed), strict=True):
        found[number] = one
    return found


def _stamp(file: Path) -> tuple[int, ...]:
    try:
        state = file.stat()
    except (OSError, ValueError):  # The error is reported when the file is read.
        return ()
    return state.st_mtime_ns, state.st_ctime_ns, state.st_size, state.st_ino


def _in_threads(doing: str, function: Callable[[Item], Found], items: Sequence[Item]) -> list[Found]:
    def task(start: int) -> list[Found]:
        return [function(item) for item in items[start : start + FILES_IN_A_TASK]]

    if len(items) >= MANY:
        logger.info("%s: %s files.", doing, f"{len(items):,}")
    found: list[Found] = []
    reported = time.monotonic()
    # `open_image` swaps the warning filters, and threads would put them back in the wrong order.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(THREADS) as pool:
        for part in pool.map(task, range(0, len(items), FILES_IN_A_TASK)):
            found += part
            if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                logger.info("%s: %s of %s.", doing, f"{len(found):,}", f"{len(items):,}")
                reported = time.monotonic()
    return found
