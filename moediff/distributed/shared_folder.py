"""An output folder that all ranks of a job write to."""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from moediff.distributed.cluster import Cluster
from moediff.errors import UserError, explain_os_errors
from moediff.output_folders import locking

SECONDS_TO_BECOME_VISIBLE = 10  # Network file systems cache the absence of a file.


@contextmanager
def locking_together(folder: Path, cluster: Cluster, option: str, own_files: Sequence[str]) -> Iterator[None]:
    """Lock `folder` for the whole job, as `locking` does.

    It also refuses a folder that some host cannot see.
    """
    with ExitStack() as stack:
        proof = None
        with cluster.together(), explain_os_errors(f"use {folder} as {option}"):
            if cluster.is_main:
                stack.enter_context(locking(folder, option, own_files))
                for stale in folder.glob(f".proof-{'[0-9a-f]' * 16}"):  # A killed job left it.
                    stale.unlink()
                proof = f".proof-{secrets.token_hex(8)}"
                (folder / proof).touch()
        (proof,) = cluster.gather(proof)
        try:
            with cluster.together():
                _check_shared(folder, proof, option)
        finally:
            (folder / proof).unlink(missing_ok=True)
        yield


def _check_shared(folder: Path, proof: str, option: str) -> None:
    deadline = time.monotonic() + SECONDS_TO_BECOME_VISIBLE
    while not any(folder.glob(f"{proof}*")):  # Listing the folder refreshes a network file system's cache.
        if time.monotonic() > deadline:
            raise UserError(
                f"{folder} is not the same folder on every host. Put {option} on a shared file system."
            )
        time.sleep(0.2)
    if not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write to {folder}. Every host needs write access.")
