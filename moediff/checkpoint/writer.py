"""Writing a checkpoint: each rank its own ranges, then rank 0 the manifest."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moediff.checkpoint.checksums import tensor_checksum
from moediff.checkpoint.folders import UNFINISHED_SUFFIX
from moediff.checkpoint.manifest import MANIFEST_FILE, Manifest, RunState, StoredRange, StoredTensor
from moediff.errors import UserError, explain_os_errors
from moediff.files import flush_to_disk, replacing


class Piece(NamedTuple):
    """The flat `values` from element `start` on, of the tensor `key` whose whole shape is `shape`."""

    key: str
    shape: torch.Size
    start: int
    values: Tensor


def write_pieces(folder: Path, rank: int, pieces: Iterable[Piece]) -> None:
    """Write this rank's part of the checkpoint that `commit` will publish. The values must be on the CPU."""
    path = _rank_file(folder, rank)
    tensors, index = {}, {}
    for key, shape, start, values in pieces:
        tensors[key] = values = values.detach().reshape(-1)
        stored = StoredRange(
            file=path.name, start=start, stop=start + len(values), crc32=tensor_checksum(values)
        )
        index[key] = StoredTensor(shape=list(shape), ranges=[stored]).model_dump()
    with replacing(path) as draft:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            save_file(tensors, draft, metadata={"index": json.dumps(index)})
        except SafetensorError as error:
            raise UserError(f"Cannot write {path}: {error}.") from error


def all_written(folder: Path, ranks: int) -> bool:
    """Whether every rank's file exists. A file gets its name only once it is complete and on disk."""
    present = set(folder.with_suffix(UNFINISHED_SUFFIX).iterdir())
    return all(_rank_file(folder, rank) in present for rank in range(ranks))


def commit(folder: Path, ranks: int, run: RunState) -> None:
    """Once all ranks have written, add the manifest and give the folder its final name."""
    draft = folder.with_suffix(UNFINISHED_SUFFIX)
    files = [_rank_file(folder, rank) for rank in range(ranks)]
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        for key, entry in _read_index(path).items():
            tensors.setdefault(key, StoredTensor(shape=entry.shape, ranges=[])).ranges.extend(entry.ranges)

    with explain_os_errors(f"write {folder}"):
        manifest = draft / MANIFEST_FILE
        manifest.write_text(Manifest(run=run, tensors=tensors).to_json())
        for path in files:
            shutil.copymode(manifest, path)  # safetensors ignores the umask.
        flush_to_disk(manifest)
        flush_to_disk(draft)
        draft.rename(folder)
        flush_to_disk(folder.parent)


def _rank_file(folder: Path, rank: int) -> Path:
    return folder.with_suffix(UNFINISHED_SUFFIX) / f"rank-{rank:05d}.safetensors"


def _read_index(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, "pt") as file:
        index = json.loads(file.metadata()["index"])
    return {key: StoredTensor.model_validate(entry) for key, entry in index.items()}
