"""Reading in loader processes, whose errors and warnings are passed on to their rank."""

import logging
import os
import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset

from moediff.distributed.device import keep_freed_memory
from moediff.errors import UserError
from moediff.signals import ignore_stop_signals

logger = logging.getLogger(__name__)

TASKS_AHEAD = 2  # For each worker.

Task = TypeVar("Task")
Result = TypeVar("Result")

_unsent_warnings: list[str] | None = None  # It is None except in a worker.


def warn(message: str) -> None:
    """Warn of something that only this process has seen. Only rank 0 has a log, and workers do not print."""
    if _unsent_warnings is not None:
        _unsent_warnings.append(message)
    elif (rank := os.environ.get("RANK", "0")) == "0":
        logger.warning("%s", message)
    else:
        print(f"Warning from rank {rank}: {message}", file=sys.stderr, flush=True)


def warn_once(message: str) -> None:
    """Warn of something that every rank has seen."""
    if os.environ.get("RANK", "0") == "0":
        warn(message)


def in_workers(
    function: Callable[[Task], Result], tasks: Iterable[Task], *, workers: int, pin_memory: bool = False
) -> Generator[Result, None, None]:
    """`map(function, tasks)`, prefetched by `workers` processes, or run in this one if that is 0."""
    reported: set[str] = set()
    for result, warnings in DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=tasks,
        collate_fn=lambda delivery: delivery,
        num_workers=workers,
        prefetch_factor=TASKS_AHEAD if workers else None,
        pin_memory=pin_memory,
        worker_init_fn=_become_worker,
        # Forked workers share the rank's index. Python 3.14's default would hand each a copy.
        multiprocessing_context="fork" if workers else None,
    ):
        for message in warnings:
            if message not in reported:
                reported.add(message)
                warn(message)
        if isinstance(result, UserError):
            raise result
        yield result


class _Calls(Dataset[tuple[Any, list[str]]]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, task: Any) -> tuple[Any, list[str]]:
        try:
            result = self.function(task)
        except UserError as error:
            result = error  # Raised in a worker, it would come back wrapped in a traceback.
        warnings = list(_unsent_warnings or ())
        if _unsent_warnings:
            _unsent_warnings.clear()
        return result, warnings


def _become_worker(_: int) -> None:
    global _unsent_warnings
    _unsent_warnings = []
    ignore_stop_signals()
    keep_freed_memory()
