"""Writing and checking a cache's shards. Each shard is complete in itself, so any rank can write any."""

import json
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from moediff.data.cache import version_1
from moediff.data.cache.manifest import MANIFEST_FILE, Manifest, StoredShard, write_json
from moediff.data.cache.plan import Plan
from moediff.data.cache.records import EncodedSample
from moediff.data.cache.statistics import LatentStatistics
from moediff.errors import explain_os_errors
from moediff.files import flush_to_disk, replacing

INDEX_FILE = "index.safetensors"
CONSTANTS_FILE = "constants.safetensors"
INDEXED = ("crc32", "labels", "buckets", "caption_ends", "caption_crc32", "image_crc32")

Tensors = dict[str, np.ndarray]


class Shard(NamedTuple):
    samples: list[EncodedSample]
    is_outdated: bool  # It has the captioned layout of format 1.


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard:05d}.safetensors"


def moments_checksum(mean_and_std: np.ndarray, label: int | None) -> int:
    return zlib.crc32(mean_and_std.data, label or 0)


def write_shard(folder: Path, plan: Plan, shard: int, samples: Sequence[EncodedSample]) -> None:
    with replacing(shard_path(folder, shard)) as draft:
        draft.write_bytes(save(_pack(plan, samples), _identity(plan, shard)))


def read_shard(folder: Path, plan: Plan, shard: int) -> Shard | None:
    """None if the shard is missing, damaged or not this cache's, and so has to be encoded."""
    try:
        with safe_open(shard_path(folder, shard), "np") as file:
            if file.metadata() != _identity(plan, shard):
                return None
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        is_outdated = version_1.RECORD_ENDS in tensors
        samples = version_1.captioned_samples(tensors) if is_outdated else _unpack(plan, tensors)
    except (OSError, SafetensorError, LookupError, ValueError):  # Damage can change any name or number.
        return None
    return Shard(samples, is_outdated) if samples else None


def finish_cache(
    folder: Path,
    plan: Plan,
    replaced: list[int],
    constants: bytes | None = None,
    statistics: LatentStatistics | None = None,
) -> None:
    """Write the index, so that training need not open every shard to start, and then the manifest."""
    columns: dict[str, list[np.ndarray]] = {}
    shards = []
    for shard in range(plan.shards):
        path = shard_path(folder, shard)
        with explain_os_errors(f"read {path}"), safe_open(path, "np") as file:
            shards.append(_locate(path))
            for name in set(INDEXED) & set(file.keys()):
                columns.setdefault(name, []).append(file.get_tensor(name))
    index = save({name: np.concatenate(parts) for name, parts in columns.items()})

    files = {INDEX_FILE: index}
    if constants is not None:
        files[CONSTANTS_FILE] = constants
        (folder / MANIFEST_FILE).unlink(missing_ok=True)  # It may have the checksum of other prompts.
    for name, content in files.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(content)
    with explain_os_errors(f"write {folder}"):
        flush_to_disk(folder)  # After a power cut, the manifest must not be there without the rest.
    manifest = Manifest(
        plan=plan,
        shards=shards,
        index_crc32=zlib.crc32(index),
        constants_crc32=None if constants is None else zlib.crc32(constants),
        replaced=sorted(replaced),
        statistics=statistics,
    )
    write_json(folder / MANIFEST_FILE, manifest)


def _pack(plan: Plan, samples: Sequence[EncodedSample]) -> Tensors:
    """Tensors for labels, buckets, captions and images are there only if the cache has those."""
    samples = [one._replace(moments=np.ascontiguousarray(one.moments, dtype="<f4")) for one in samples]
    tensors = _checksums(plan, samples) | {"replaced": np.array([one.was_replaced for one in samples])}
    tensors["moments"] = _joined(plan, [one.moments for one in samples])
    if plan.image_channels:
        tensors["images"] = _joined(plan, _images(samples))
    if len(plan.bucket_sizes) > 1:
        tensors["buckets"] = np.array([one.bucket for one in samples], dtype="<i4")
    if plan.num_classes:
        tensors["labels"] = np.array([one.label for one in samples], dtype="<i4")
    if plan.encoder:
        tensors["captions"] = np.frombuffer(b"".join(one.captions for one in samples), dtype=np.uint8)
        tensors["caption_ends"] = np.cumsum([len(one.captions) for one in samples], dtype="<i8")
    return tensors


def _unpack(plan: Plan, tensors: Tensors) -> list[EncodedSample] | None:
    count = len(tensors["replaced"])
    buckets = tensors["buckets"].tolist() if len(plan.bucket_sizes) > 1 else [0] * count
    labels = tensors["labels"].tolist() if plan.num_classes else [None] * count
    captions = [b""] * count
    if plan.encoder:
        captions = [part.tobytes() for part in np.split(tensors["captions"], tensors["caption_ends"])[:-1]]
    moments = _split(tensors["moments"], [plan.moments_shape(bucket) for bucket in buckets])
    images: Sequence[np.ndarray | None] = [None] * count
    if plan.image_channels:
        images = _split(tensors["images"], [plan.image_shape(bucket) for bucket in buckets])
    rows = zip(moments, labels, captions, buckets, tensors["replaced"].tolist(), images, strict=True)
    samples = [EncodedSample(*row) for row in rows]
    is_sound = all(np.array_equal(tensors[name], sums) for name, sums in _checksums(plan, samples).items())
    return samples if is_sound else None


def _joined(plan: Plan, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """One array for each sample. With buckets their shapes differ, so they are flattened."""
    if len(plan.bucket_sizes) == 1:
        return np.ascontiguousarray(np.stack(arrays))
    return np.concatenate([one.ravel() for one in arrays])


def _split(joined: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    parts = np.split(joined.ravel(), np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _images(samples: Sequence[EncodedSample]) -> list[np.ndarray]:
    return [one.image for one in samples if one.image is not None]


def _checksums(plan: Plan, samples: Sequence[EncodedSample]) -> Tensors:
    """The plain and the mirrored moments each have their own, because training reads only one of them."""
    sums: dict[str, object] = {
        "crc32": [[moments_checksum(side, one.label) for side in one.moments] for one in samples]
    }
    if plan.encoder:
        sums["caption_crc32"] = [zlib.crc32(one.captions) for one in samples]
    if plan.image_channels:
        sums["image_crc32"] = [zlib.crc32(image.tobytes()) for image in _images(samples)]
    return {name: np.array(values, dtype="<u4") for name, values in sums.items()}


def _identity(plan: Plan, shard: int) -> dict[str, str]:
    # It is one entry, because safetensors writes several in a random order.
    return {"shard": f"{shard} of {plan.fingerprint}"}


def _locate(path: Path) -> StoredShard:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    moments, captions, images = (
        start + header[name]["data_offsets"][0] if name in header else 0
        for name in ("moments", "captions", "images")
    )
    size = path.stat().st_size
    return StoredShard(size=size, offset=moments, captions_offset=captions, images_offset=images)
