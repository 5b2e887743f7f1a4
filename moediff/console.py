"""The terminal. Paths and other text from users are printed as they are, never as markup."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


class PipeTolerantConsole(Console):
    def on_broken_pipe(self) -> None:
        """Go quiet instead of exiting as rich does.

        A stopped launcher closes its ssh connections while the ranks are still saving.
        """
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


console = PipeTolerantConsole(markup=False, emoji=False, highlight=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    """Prints log records above a running progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if console.is_terminal and getattr(record, "shown_by_progress_bar", False):
            return
        is_warning = record.levelno >= logging.WARNING
        console.print(
            f"{'Warning: ' * is_warning}{record.getMessage()}", style="yellow" if is_warning else None
        )


def progress_bar(label: str, is_shown: bool = True) -> Progress:
    """A progress bar followed by the task's description. It is drawn on terminals only."""
    columns = (
        TextColumn(label),
        MofNCompleteColumn(),
        BarColumn(20),
        TextColumn("{task.description}", markup=False),
    )
    return Progress(
        *columns, console=console, disable=not (is_shown and console.is_terminal), refresh_per_second=2
    )


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yield the transformers module with its logging silenced.

    Otherwise every rank that loads a model draws a progress bar and lists the unused weights.
    """
    import transformers  # Slow to import.

    log = transformers.logging
    verbosity, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield transformers
    finally:
        log.set_verbosity(verbosity)
        if has_bars:
            log.enable_progress_bar()


def markdown_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """A Markdown table, padded so that it also reads well on a terminal.

    The first row holds the headings. The first column is aligned left and the others right.
    """
    first, *others = widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [
        f"| {' | '.join([name.ljust(first), *map(str.rjust, cells, others)])} |" for name, *cells in ruled
    ]
