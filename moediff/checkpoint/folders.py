"""Where a run keeps its checkpoints."""

import logging
import os
import re
import shutil
import zlib
from collections.abc import Container
from functools import cache
from itertools import count
from pathlib import Path

from moediff.checkpoint.manifest import MANIFEST_FILE
from moediff.errors import UserError, explain_os_errors
from moediff.files import is_stray

logger = logging.getLogger(__name__)

UNFINISHED_SUFFIX = ".partial"
BEST_LINK = "best"
SCORE_FILE = "score.json"
OWN_FILE = re.compile(r"manifest\.json|score\.json|rank-\d+\.safetensors")


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def snapshot_folder(run: Path, step: int) -> Path:
    return run / "snapshots" / f"step-{step:08d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first. They are ordered by step, not by file time."""
    return _by_step(run / "checkpoints")


def saved_after(run: Path, step: int) -> list[Path]:
    """The checkpoints and snapshots that are later than `step`."""
    return [
        folder for folder in (*list_checkpoints(run), *_by_step(run / "snapshots")) if step_of(folder) > step
    ]


def _by_step(parent: Path) -> list[Path]:
    folders = [folder for folder in parent.glob("step-*") if re.fullmatch(r"step-\d+", folder.name)]
    return sorted(folders, key=step_of)


def past_best_link(path: Path) -> Path:
    """Where `RUN/best` points now, as a run in training may move that link. Other paths are kept."""
    return path.resolve() if path.name == BEST_LINK and path.is_symlink() else path


def find_checkpoint(path: Path) -> Path:
    """`path` itself if it is a checkpoint, or the newest one of the run at `path`."""
    if not path.exists():
        hint = " A run has that link once eval.every has scored a step." if path.name == BEST_LINK else ""
        raise UserError(f"{path} does not exist.{hint} Give the folder of a run or of a checkpoint.")
    path = past_best_link(path)
    if (path / MANIFEST_FILE).exists() or any(path.glob("rank-*.safetensors")):
        return path
    if checkpoints := list_checkpoints(path):
        return checkpoints[-1]
    raise UserError(f"{path} is neither a checkpoint nor a run that has saved one in checkpoints/.")


def protect_base(base: Path, run: Path) -> None:
    """If `base` is a checkpoint, leave a note in it that `run` needs it, so that it is never pruned."""
    if not base.exists():
        raise UserError(f"The base {base} has been deleted meanwhile. Repeat the command.")
    if not (base / MANIFEST_FILE).exists():
        return
    name = os.fsencode(run.resolve())
    note = base / f"base-of-{zlib.crc32(name):08x}.txt"
    try:
        if not note.exists():
            note.write_bytes(
                b"This run needs this checkpoint, which is not pruned while this file exists:\n"
                + name
                + b"\n"
            )
    except OSError as error:
        logger.warning(
            "Cannot mark %s as this run's base (%s). Make sure that its own run does not prune it.",
            base,
            error.strerror,
        )


def prune_checkpoints(
    run: Path, keep: int, keep_every: int | None, steps: Container[int | None] = ()
) -> None:
    """Delete all but the newest `keep`, those at multiples of `keep_every` steps, and those at `steps`.

    A checkpoint is also kept if it is a symlink, or if it holds files that moediff did not write.
    """
    with explain_os_errors(f"delete old checkpoints in {run}"):
        for folder in list_checkpoints(run)[:-keep]:
            if (
                folder.is_symlink()
                or step_of(folder) in steps
                or (keep_every and step_of(folder) % keep_every == 0)
            ):
                continue
            names = (entry.name for entry in folder.iterdir())
            if others := [name for name in names if not (is_stray(name) or OWN_FILE.fullmatch(name))]:
                _log_kept_once(folder, min(others))
            else:
                # It is renamed first, so that a half-deleted folder is never taken for a checkpoint.
                shutil.rmtree(folder.rename(folder.with_suffix(UNFINISHED_SUFFIX)))


@cache
def _log_kept_once(folder: Path, name: str) -> None:
    logger.info("%s is not pruned, because it holds %s.", folder, name)


def delete_unfinished(run: Path) -> None:
    """Delete partly written checkpoints and snapshots. Call it only while no rank is saving."""
    for kind in "checkpoints", "snapshots":
        for folder in run.glob(f"{kind}/step-*{UNFINISHED_SUFFIX}"):
            if not re.fullmatch(r"step-\d+", folder.stem):
                continue
            if folder.is_symlink():  # The first release renamed a link when it tried to prune it.
                folder.unlink()
            else:
                shutil.rmtree(folder)


def previews_after(run: Path, step: int) -> list[Path]:
    files = (file for file in run.glob("previews/step-*.png") if re.fullmatch(r"step-\d+", file.stem))
    return [file for file in files if step_of(file.with_suffix("")) > step]


def set_aside(run: Path, paths: list[Path]) -> Path:
    """Move checkpoints, snapshots and previews, with a copy of the metrics, to a new `set-aside/<n>/`."""
    place = next(path for number in count(1) if not (path := run / "set-aside" / str(number)).exists())
    with explain_os_errors(f"move checkpoints to {place}"):
        (place / "checkpoints").mkdir(parents=True)
        if (run / "metrics.jsonl").exists():
            shutil.copy(run / "metrics.jsonl", place)
        for path in paths:
            new = place / path.parent.name / path.name
            new.parent.mkdir(exist_ok=True)
            if path.is_symlink():  # A relative link would lead elsewhere from its new place.
                new.symlink_to(os.path.realpath(path))
                path.unlink()
            else:
                shutil.move(path, new)  # checkpoints/ may lie on another disk.
    return place
