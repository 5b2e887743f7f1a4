"""The run folder that an import writes: weights and settings, and no optimizer state."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from moediff.checkpoint.folders import checkpoint_folder
from moediff.checkpoint.manifest import IMPORTED, Progress, RunState
from moediff.checkpoint.writer import Piece, commit, write_pieces
from moediff.config.loading import dump_config
from moediff.config.schema import RunConfig
from moediff.families.base.family import Family
from moediff.output_folders import new_folder

BYTES_IN_A_FILE = 2**29  # Bounds the memory that an import needs.


def write_run(out: Path, config: RunConfig, network: Family, step: int, pieces: Iterable[Piece]) -> None:
    """The keys of `pieces` start with `weights/`, `ema/` or `constants/`."""
    run = RunState(
        progress=Progress(step=step, examples_seen=step * config.train.global_batch_size),
        data_fingerprint=IMPORTED,
        loss_scale=None,
        model_class=network.class_name,
        architecture=network.architecture,
        config=config.model_dump(mode="json"),
    )
    with new_folder(out) as draft:
        folder = checkpoint_folder(draft, step)
        for number, held in enumerate(_in_files(pieces)):
            write_pieces(folder, number, held)
        commit(folder, number + 1, run)
        (draft / "config.yaml").write_text(dump_config(config), encoding="utf-8")


def _in_files(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    held: list[Piece] = []
    for piece in pieces:
        if sum(other.values.nbytes for other in held) >= BYTES_IN_A_FILE:
            yield held
            held = []
        held.append(piece)
    yield held
