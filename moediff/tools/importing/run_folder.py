"""The run folder that an import writes: weights and settings, and no optimizer state."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from moediff.checkpoint.folders import checkpoint_folder
from moediff.checkpoint.manifest import Progress, RunState
from moediff.checkpoint.writer import Piece, commit, write_pieces
from moediff.config.loading import dump_config
from moediff.config.schema import RunConfig
from moediff.errors import UserError, explain_os_errors
from moediff.files import replacing
from moediff.models.network import Network

BYTES_IN_A_FILE = 2**29  # Bounds the memory that an import needs.


def require_empty(out: Path) -> None:
    with explain_os_errors(f"use {out} as --out"):
        if out.exists() and any(out.iterdir()):
            raise UserError(f"{out} is not empty, and an import overwrites nothing. Choose a new --out.")


def write_run(out: Path, config: RunConfig, network: Network, step: int, pieces: Iterable[Piece]) -> None:
    """The keys of `pieces` start with `weights/`, `ema/` or `constants/`."""
    run = RunState(
        progress=Progress(step=step, examples_seen=step * config.train.global_batch_size),
        data_fingerprint="imported",  # Matches no data, so that nothing resumes without optimizer state.
        loss_scale=None,
        model_class=network.class_name,
        architecture=network.architecture,
        config=config.model_dump(mode="json"),
    )
    folder = checkpoint_folder(out, step)
    with explain_os_errors(f"create {folder.parent}"):
        folder.parent.mkdir(parents=True)  # Of two imports at once, the second fails here.
    try:
        for number, held in enumerate(_in_files(pieces)):
            write_pieces(folder, number, held)
        commit(folder, number + 1, run)
        with replacing(out / "config.yaml") as draft:
            draft.write_text(dump_config(config), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder.parent, ignore_errors=True)  # So that the command can be repeated.
        raise


def _in_files(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    held: list[Piece] = []
    for piece in pieces:
        if sum(other.values.nbytes for other in held) >= BYTES_IN_A_FILE:
            yield held
            held = []
        held.append(piece)
    yield held
