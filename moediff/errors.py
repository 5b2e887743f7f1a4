"""The errors that reach users as messages rather than tracebacks."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A mistake that the user can fix. The message says what is wrong and what to do."""


class DamagedCheckpointError(UserError):
    """A checkpoint whose files are missing, truncated or corrupt. An older one may still be usable."""


class TrainingError(RuntimeError):
    """A failure during training that could not have been detected before the run started."""


def either(options: Iterable[object]) -> str:
    """Spell out alternatives: `1, 2 or 4`."""
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


@contextmanager
def explain_os_errors(action: str) -> Iterator[None]:
    """Turn a missing file, a full disk or a permission error into `Cannot <action>: <reason>.`"""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot {action}: {error.strerror or error}.") from error


def is_out_of_memory(error: Exception) -> bool:
    """Whether the host or a GPU ran out of memory.

    This module must not import torch, so it recognises torch's error by name.
    """
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))


@contextmanager
def explain_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"Out of memory. {summary(error)[:300]}.\n"
            "Use a smaller model or batch, or more ranks. For training, `moediff plan` shows what fits."
        ) from error


def summary(error: Exception) -> str:
    """The type and first line of an unexpected error."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line.rstrip('.')}"


def explanation(error: Exception) -> str:
    """A `UserError`'s own words, or else the `summary`. Neither ends in a full stop."""
    return str(error).rstrip(".") if isinstance(error, UserError) else summary(error)


def summary_with_place(error: Exception) -> str:
    """The `summary` of an error in a user's code, with its innermost line outside installed libraries."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([each for each in frames[1:] if "-packages" not in each.filename] or frames)[-1]
    return f"{summary(error)} ({frame.filename}, line {frame.lineno})"
