"""Where a run keeps its checkpoints."""

import re
import shutil
from itertools import count
from pathlib import Path

from moediff.checkpoint.manifest import MANIFEST_FILE
from moediff.errors import UserError, explain_os_errors

UNFINISHED_SUFFIX = ".partial"


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def snapshot_folder(run: Path, step: int) -> Path:
    return run / "snapshots" / f"step-{step:08d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first, by step rather than by file time."""
    return _by_step(run / "checkpoints")


def saved_after(run: Path, step: int) -> list[Path]:
    """Checkpoints and snapshots."""
    return [
        folder for folder in (*list_checkpoints(run), *_by_step(run / "snapshots")) if step_of(folder) > step
    ]


def _by_step(parent: Path) -> list[Path]:
    folders = [folder for folder in parent.glob("step-*") if re.fullmatch(r"step-\d+", folder.name)]
    return sorted(folders, key=step_of)


def find_checkpoint(path: Path) -> Path:
    """`path` itself if it is a checkpoint, or the newest one of the run at `path`."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give the folder of a run or of a checkpoint.")
    if (path / MANIFEST_FILE).exists() or any(path.glob("rank-*.safetensors")):
        return path
    if checkpoints := list_checkpoints(path):
        return checkpoints[-1]
    raise UserError(f"{path} is neither a checkpoint nor a run that has saved one in checkpoints/.")


def prune_checkpoints(run: Path, keep: int, keep_every: int | None) -> None:
    """Delete all but the newest `keep` and those at multiples of `keep_every` steps."""
    with explain_os_errors(f"delete old checkpoints in {run}"):
        for folder in list_checkpoints(run)[:-keep]:
            if keep_every is None or step_of(folder) % keep_every:
                # Renamed first, so that a half-deleted folder never passes for a checkpoint.
                shutil.rmtree(folder.rename(folder.with_suffix(UNFINISHED_SUFFIX)))


def delete_unfinished(run: Path) -> None:
    """Only while no rank is saving."""
    for kind in "checkpoints", "snapshots":
        for folder in run.glob(f"{kind}/step-*{UNFINISHED_SUFFIX}"):
            shutil.rmtree(folder)


def set_aside(run: Path, folders: list[Path]) -> Path:
    """Move checkpoints and snapshots, with a copy of the metrics, to where nothing resumes or prunes them."""
    place = next(path for number in count(1) if not (path := run / "set-aside" / str(number)).exists())
    with explain_os_errors(f"move checkpoints to {place}"):
        (place / "checkpoints").mkdir(parents=True)
        if (run / "metrics.jsonl").exists():
            shutil.copy(run / "metrics.jsonl", place)
        for folder in folders:
            (place / folder.parent.name).mkdir(exist_ok=True)
            folder.rename(place / folder.parent.name / folder.name)
    return place
