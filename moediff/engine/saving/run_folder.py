"""Locking a run folder for one job, and its status file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

from moediff.checkpoint.folders import delete_unfinished
from moediff.distributed.cluster import Cluster
from moediff.distributed.shared_folder import locking_together
from moediff.errors import UserError, explain_os_errors
from moediff.files import replacing

Status = Literal["running", "finished", "interrupted", "stopped"]

OWN_FILES = (
    "config.yaml",
    "eval-reference.safetensors",
    "kernel.json",
    "metrics.jsonl",
    "status",
    "previews/step-*.png",
    "profiles/step*",
)


@contextmanager
def claim_run_folder(run: Path, cluster: Cluster) -> Iterator[None]:
    with locking_together(run, cluster, "output_dir", OWN_FILES):
        with cluster.together(), explain_os_errors(f"use {run} as output_dir"):
            if cluster.is_main:
                _check_status_file(run / "status")
                delete_unfinished(run)
        yield


def write_status(run: Path, status: Status) -> None:
    """Record the status for job scripts, which cannot tell from exit status 0 whether steps remain."""
    with replacing(run / "status") as draft:
        draft.write_text(f"{status}\n")


def _check_status_file(path: Path) -> None:
    if path.exists() and path.read_text(errors="replace").strip() not in ("", *get_args(Status)):
        raise UserError(
            f"A run would replace {path}, which is of unknown origin. Move it, or change output_dir."
        )
