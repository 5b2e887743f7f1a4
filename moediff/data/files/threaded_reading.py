"""Reading a little of each of very many files at the start, on file systems that are slow to answer."""

import logging
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

logger = logging.getLogger(__name__)

MANY = 1000  # Fewer files are read without a log message.
THREADS = 32
FILES_IN_A_TASK = 64
SECONDS_BETWEEN_REPORTS = 30

Item = TypeVar("Item")
Found = TypeVar("Found")


def read_each(what: str, read: Callable[[Item], Found], items: Sequence[Item]) -> list[Found]:
    """`read` of each item, in threads. `what` names the results in the log."""

    def task(start: int) -> list[Found]:
        return [read(item) for item in items[start : start + FILES_IN_A_TASK]]

    if len(items) >= MANY:
        logger.info("Reading %s: %s files.", what, f"{len(items):,}")
    found: list[Found] = []
    reported = time.monotonic()
    # `open_image` swaps the warning filters, and threads would put them back in the wrong order.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(THREADS) as pool:
        for part in pool.map(task, range(0, len(items), FILES_IN_A_TASK)):
            found += part
            if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                logger.info("Reading %s: %s of %s.", what, f"{len(found):,}", f"{len(items):,}")
                reported = time.monotonic()
    return found
