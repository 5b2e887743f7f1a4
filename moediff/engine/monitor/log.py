"""A run's train.log, and errors that are logged without ending the run."""

import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moediff.distributed.cluster import is_lost_contact
from moediff.errors import TrainingError, explain_os_errors

logger = logging.getLogger(__name__)


@contextmanager
def never_fatal(action: str) -> Iterator[None]:
    """Log an error and carry on, since a failed preview or line of metrics should not end a run."""
    try:
        yield
    except Exception as error:
        if is_lost_contact(error):
            raise
        cause = error if isinstance(error, TrainingError) else f"{type(error).__name__}: {error}"
        logger.warning("Could not %s, and training goes on. %s", action, cause)


class _LogFile(logging.FileHandler):
    has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        """Warn only once. By default, logging would print a traceback for every line."""
        if not self.has_failed:
            self.has_failed = True
            logger.warning("Cannot write to %s: %s", self.baseFilename, sys.exception())


class _EarlyWarnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.records: deque[logging.LogRecord] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


@contextmanager
def keeping_warnings() -> Iterator[None]:
    """Keep warnings for train.log, because the data and the models are opened before that file is."""
    package, handler = logging.getLogger("moediff"), _EarlyWarnings()
    package.addHandler(handler)
    try:
        yield
    finally:
        package.removeHandler(handler)


@contextmanager
def logging_to(run: Path) -> Iterator[None]:
    """Copy the package's log to the run's train.log."""
    with explain_os_errors(f"write {run / 'train.log'}"):
        handler = _LogFile(run / "train.log", encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger("moediff")
    package.setLevel(logging.INFO)
    for early in (each for each in package.handlers if isinstance(each, _EarlyWarnings)):
        for record in early.records:
            handler.handle(record)
    package.addHandler(handler)
    try:
        yield
    finally:
        package.removeHandler(handler)
        with suppress(OSError):
            handler.close()
