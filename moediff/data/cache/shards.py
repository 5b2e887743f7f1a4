"""Writing and checking the files of a cache. Each shard is whole in itself, so any rank can make any."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from moediff.data.cache.manifest import (
    INDEX_FILE,
    MANIFEST_FILE,
    BasePlan,
    Manifest,
    Plan,
    StoredShard,
    write_record,
)
from moediff.errors import explain_os_errors
from moediff.files import flush_to_disk, replacing


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard:05d}.safetensors"


def write_shard(
    folder: Path, plan: Plan, shard: int, moments: np.ndarray, labels: np.ndarray, replaced: np.ndarray
) -> None:
    """`moments` is [sample, plain or mirrored, mean or deviation, C, H, W], so that a use is one read."""
    moments, labels = np.ascontiguousarray(moments, dtype="<f4"), labels.astype("<i4")
    tensors = {
        "moments": moments,
        "labels": labels,
        "replaced": replaced.astype(bool),
        "crc32": _checksums(moments, labels),
    }
    with replacing(shard_path(folder, shard)) as draft:
        draft.write_bytes(save(tensors, shard_identity(plan, shard)))


def inspect_shard(folder: Path, plan: Plan, shard: int) -> list[int] | None:
    """The replaced samples of a sound shard, or `None` if it has to be written."""
    try:
        with safe_open(shard_path(folder, shard), "np") as file:
            if file.metadata() != shard_identity(plan, shard):
                return None
            moments, labels, replaced, checksums = map(
                file.get_tensor, ("moments", "labels", "replaced", "crc32")
            )
    except (OSError, SafetensorError):
        return None
    if not np.array_equal(_checksums(moments, labels), checksums):
        return None
    return (plan.samples_of(shard).start + np.flatnonzero(replaced)).tolist()


def finish_cache(folder: Path, plan: Plan, replaced: list[int]) -> None:
    index = write_index(folder, plan, "moments", ("labels", "crc32"))
    write_record(folder / MANIFEST_FILE, Manifest(plan=plan, replaced=sorted(replaced), **index))


def write_index(folder: Path, plan: BasePlan, samples: str, keys: Sequence[str]) -> dict[str, Any]:
    """Gather the shards' `keys` into one file, so that training need not open every shard to start.

    Returns the manifest's fields on it, and on where each shard has its tensor `samples`.
    """
    parts: dict[str, list[np.ndarray]] = {key: [] for key in keys}
    shards = []
    for shard in range(plan.shards):
        path = shard_path(folder, shard)
        with explain_os_errors(f"read {path}"):
            shards.append(_locate(path, samples))
            with safe_open(path, "np") as file:
                for key, found in parts.items():
                    found.append(file.get_tensor(key))
    index = save({key: np.concatenate(found) for key, found in parts.items()})
    with replacing(folder / INDEX_FILE) as draft:
        draft.write_bytes(index)
    with explain_os_errors(f"write {folder}"):
        flush_to_disk(folder)  # After a power cut, the manifest must not be there without the rest.
    return {"shards": shards, "index_crc32": zlib.crc32(index)}


def record_checksum(mean_and_deviation: np.ndarray, label: int) -> int:
    return zlib.crc32(mean_and_deviation.data, label)


def _checksums(moments: np.ndarray, labels: np.ndarray) -> np.ndarray:
    pairs = zip(moments, labels.tolist(), strict=True)
    return np.array([[record_checksum(side, label) for side in pair] for pair, label in pairs], dtype="<u4")


def shard_identity(plan: BasePlan, shard: int) -> dict[str, str]:
    # One entry, because safetensors writes several in a random order.
    return {"shard": f"{shard} of {plan.fingerprint}"}


def _locate(path: Path, tensor: str) -> StoredShard:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        offset = file.tell() + header[tensor]["data_offsets"][0]
    return StoredShard(size=path.stat().st_size, offset=offset)
