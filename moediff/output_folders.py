"""Locking and safely writing the folders that commands output. See docs/2-train/checkpoints.md.

Only one job at a time may use a folder. It removes the temporary files (drafts) that a killed job has
left, and never removes a file that moediff did not write.
"""

import fcntl
import logging
import os
import re
import shutil
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from moediff.errors import UserError, explain_os_errors
from moediff.files import flush_to_disk, is_stray

logger = logging.getLogger(__name__)

LOCK_FILE = ".lock"
DRAFT_FOLDER = ".moediff-draft"
LAST_TO_APPEAR = ("model_index.json", "config.json", "adapter_config.json", "checkpoints")


@contextmanager
def locking(folder: Path, option: str, own_files: Sequence[str] = ()) -> Iterator[None]:
    """Create and lock `folder`. `option` is the flag or key that named it, for error messages.

    `own_files` are patterns for the files that the command writes through `replacing`.
    """
    with explain_os_errors(f"use {folder} as {option}"):
        target = Path(os.path.realpath(folder))  # A symlink may point to a folder that does not exist yet.
        is_new = not target.exists()
        target.mkdir(parents=True, exist_ok=True)
        lock = _take_lock(target / LOCK_FILE, folder, option)
    try:
        with explain_os_errors(f"clear up in {folder}"):
            _delete_drafts(target, own_files)
        yield
    finally:
        with suppress(OSError):
            (target / LOCK_FILE).unlink()
        lock.close()
        with suppress(OSError):
            if is_new:
                target.rmdir()  # This succeeds only if the command has written nothing.


def refuse_unknown_files(folder: Path, patterns: Iterable[str]) -> None:
    """Refuse a folder of unknown origin if the command would overwrite a file that matches `patterns`."""
    if found := next((file for pattern in patterns for file in folder.glob(pattern)), None):
        raise UserError(
            f"This command would replace {found}, which is of unknown origin. "
            "Move it, or choose another --out."
        )


def require_empty(folder: Path) -> None:
    """Refuse a folder that has content. Hidden files and a volume's lost+found do not count."""
    with explain_os_errors(f"use {folder} as --out"):
        if folder.exists() and (names := [each.name for each in folder.iterdir() if not is_stray(each.name)]):
            raise UserError(
                f"{folder} is not empty: it holds {min(names)}, and this command overwrites nothing. "
                "Choose a new or empty --out."
            )


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose content moves to the new or empty `folder` once it is complete."""
    require_empty(folder)
    target = Path(os.path.realpath(folder))
    # A folder that exists may be a volume or someone's working folder, and so cannot be replaced.
    held = target if target.exists() else target.with_name(f"{DRAFT_FOLDER}.{target.name}")
    draft = held / DRAFT_FOLDER
    try:
        with locking(held, "--out"), _explain_write_errors(folder):
            try:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                yield draft
                finish_files(draft)
                require_empty(folder)
                _publish(draft, target)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    finally:
        with suppress(OSError):
            if held != target:
                held.rmdir()


def finish_files(draft: Path) -> None:
    """Flush a folder's files to disk, and give them the umask's mode, which safetensors ignores."""
    mode = draft.stat().st_mode & 0o666
    for path in (*draft.rglob("*"), draft):
        if path.is_file():
            with suppress(PermissionError):  # Some file systems do not support modes.
                path.chmod(mode)
        flush_to_disk(path)


def _publish(draft: Path, target: Path) -> None:
    if not target.exists():
        draft.rename(target)
        flush_to_disk(target.parent)
        return
    for entry in sorted(draft.iterdir(), key=lambda entry: entry.name in LAST_TO_APPEAR):
        entry.rename(target / entry.name)
    flush_to_disk(target)


@contextmanager
def _explain_write_errors(folder: Path) -> Iterator[None]:
    with explain_os_errors(f"write {folder}"):
        try:
            yield
        except Exception as error:
            # safetensors and tokenizers are written in Rust, and have errors of their own for a full disk.
            if code := re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error)):
                raise UserError(f"Cannot write {folder}: {os.strerror(int(code[1] or code[2]))}.") from error
            raise


def _take_lock(path: Path, folder: Path, option: str) -> TextIO:
    """Take a POSIX lock, which is released however the process ends and which workers do not inherit."""
    while True:
        file = path.open("a+", errors="replace")
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            with file:
                file.seek(0)
                raise UserError(
                    f"{folder} is in use by another job ({file.read(200)}). Stop it, or change {option}."
                ) from None
        except OSError as error:
            logger.warning(
                "%s cannot be locked (%s), so nothing keeps a second job out of it.", folder, error.strerror
            )
        # The previous job may have deleted this file after we opened it and before we locked it.
        if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
            break
        file.close()
    file.truncate(0)
    file.write(f"process {os.getpid()} on {socket.gethostname()}")
    file.flush()
    return file


def _delete_drafts(folder: Path, own_files: Sequence[str]) -> None:
    """Delete the temporary files of `replacing`, which are named `.<pid>.<name>`."""
    for own in map(Path, own_files):
        for draft in (folder / own.parent).glob(f".[0-9]*.{own.name}"):
            if (name := re.fullmatch(r"\.\d+\.(.*)", draft.name)) and Path(name[1]).match(own.name):
                draft.unlink()
