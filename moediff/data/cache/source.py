"""Training from a finished cache."""

import os
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load

from moediff.data.cache.manifest import (
    INDEX_FILE,
    MANIFEST_FILE,
    PLAN_FILE,
    BaseManifest,
    Manifest,
    Record,
    damaged,
    read_record,
)
from moediff.data.cache.shards import record_checksum, shard_path
from moediff.data.source import Sample, Shape
from moediff.data.vae import Vae
from moediff.errors import UserError, explain_os_errors


class CacheSource:
    """Checks the files' sizes at the start, and each latent against its checksum as it is read."""

    def __init__(self, folder: Path, shape: Shape, vae: Vae) -> None:
        manifest = read_manifest(
            folder, Manifest, "folder for images or npz for ProMoE's and DiffMoE's caches"
        )
        plan = manifest.plan
        if mismatch := plan.mismatch(vae, shape):
            raise UserError(f"The cache {folder} {mismatch}, or make a new cache with `moediff cache`.")
        self.num_classes, self.class_names = plan.num_classes, plan.class_names
        self.fingerprint, self.shape, self.shard_size = plan.fingerprint, shape, plan.shard_size
        self.offsets = [shard.offset for shard in manifest.shards]
        self.paths, index = open_shards(folder, manifest)
        self.labels, self.checksums = index["labels"], index["crc32"]

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int, mirrored: bool) -> Sample:
        shard, row = divmod(index, self.shard_size)
        path, label, side = self.paths[shard], int(self.labels[index]), int(mirrored)
        record = np.empty((2, *self.shape), dtype="<f4")
        # Not mapped: a shard that fails or shrinks would end the job with SIGBUS, and name no file.
        with explain_os_errors(f"read {path}"):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                size = os.preadv(
                    descriptor, [record.data], self.offsets[shard] + (2 * row + side) * record.nbytes
                )
            finally:
                os.close(descriptor)
        if size != record.nbytes or record_checksum(record, label) != self.checksums[index, side]:
            raise damaged(path, f"does not match its checksum at sample {index:,}")
        return Sample(record[0], label, record[1])


def open_shards(folder: Path, manifest: BaseManifest) -> tuple[list[Path], dict[str, np.ndarray]]:
    """Their paths, once their sizes are checked, and the index."""
    paths = [shard_path(folder, shard) for shard in range(manifest.plan.shards)]
    with explain_os_errors(f"read the cache {folder}"):
        for path, shard in zip(paths, manifest.shards, strict=True):
            if (size := _size(path)) != shard.size:
                raise damaged(path, f"has {size:,} bytes, not {shard.size:,}")
    return paths, load(read_checked(folder / INDEX_FILE, manifest.index_crc32))


def read_checked(path: Path, checksum: int) -> bytes:
    with explain_os_errors(f"read the cache {path.parent}"):
        _size(path)
        content = path.read_bytes()
    if zlib.crc32(content) != checksum:
        raise damaged(path, "does not match its checksum")
    return content


def read_manifest(folder: Path, schema: type[Record], other_kinds: str) -> Record:
    with explain_os_errors(f"read {folder}"):
        if (folder / MANIFEST_FILE).exists():
            return read_record(folder / MANIFEST_FILE, schema)
        if (folder / PLAN_FILE).exists():
            raise UserError(
                f"The cache {folder} is unfinished: it has no {MANIFEST_FILE}. "
                "Repeat the `moediff cache` command, which goes on where it stopped."
            )
    raise UserError(
        f"{folder} is no latent cache: it has no {MANIFEST_FILE}. Make one with `moediff cache`, "
        f"or set data.kind to {other_kinds}."
    )


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
