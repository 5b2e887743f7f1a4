"""The format of a cache of captioned images. Records differ in size, and are found by number alone."""

import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, PositiveInt
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from moediff.data.cache.manifest import BaseManifest, BasePlan, VaeRecord
from moediff.data.cache.shards import shard_identity, shard_path
from moediff.data.source import Shape
from moediff.data.text.buckets import Size
from moediff.data.text.source import Features
from moediff.files import replacing

CONSTANTS_FILE = "constants.safetensors"


class EncoderRecord(BaseModel):
    path: str | None
    fingerprint: str | None  # None for features that came stored.
    length: PositiveInt
    width: PositiveInt
    dtype: Literal["float16", "float32"]


class CaptionedPlan(BasePlan):
    vae: VaeRecord | None
    encoder: EncoderRecord
    shape: Shape  # Of the model's square samples.
    bucket_sizes: list[Size]
    has_mirrored: bool
    prompt: str | None
    record_bytes: PositiveInt  # The mean of a few, for the disk check.

    @property
    def sample_bytes(self) -> int:
        return self.record_bytes

    @property
    def fingerprint(self) -> str:
        encoders = [self.vae and self.vae.fingerprint, self.encoder.fingerprint, self.encoder.length]
        parts = [self.data_fingerprint, *encoders, self.shape, self.has_mirrored]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class CaptionedManifest(BaseManifest):
    plan: CaptionedPlan
    constants_crc32: int


def pack_record(values: np.ndarray, original_size: Size, text: str, captions: Sequence[Features]) -> bytes:
    """`values` is [plain or mirrored, mean or deviation, C, H, W]. Either of the first two may be 1 long."""
    tensors = {
        "values": np.ascontiguousarray(values, dtype="<f4"),
        "original_size": np.array(original_size, dtype="<i4"),
        "text": np.frombuffer(text.encode(errors="replace"), dtype=np.uint8),
    }
    for number, features in enumerate(captions):
        # No network looks at T5's padding, which is most of a short caption.
        rows = int(np.flatnonzero(features["mask"]).max(initial=0)) + 1 if "mask" in features else None
        tensors |= {f"{number}/{name}": np.ascontiguousarray(one[:rows]) for name, one in features.items()}
    return save(tensors)


def unpack_record(record: bytes) -> tuple[np.ndarray, Size, str, list[Features]]:
    tensors, captions = load(record), list[Features]()
    while f"{len(captions)}/caption" in tensors:
        prefix = f"{len(captions)}/"
        captions.append(
            {key.removeprefix(prefix): one for key, one in tensors.items() if key.startswith(prefix)}
        )
    height, width = tensors["original_size"].tolist()
    return tensors["values"], (height, width), tensors["text"].tobytes().decode(), captions


def write_shard(
    folder: Path,
    plan: CaptionedPlan,
    shard: int,
    records: Sequence[bytes],
    replaced: Sequence[bool],
    bucket_of: np.ndarray,
) -> None:
    """`bucket_of` is for the whole data set."""
    tensors: Mapping[str, np.ndarray] = {
        "records": np.frombuffer(b"".join(records), dtype=np.uint8),
        "ends": np.cumsum([len(record) for record in records], dtype="<i8"),
        "crc32": np.array([zlib.crc32(record) for record in records], dtype="<u4"),
        "replaced": np.array(replaced, dtype=bool),
        "buckets": bucket_of[plan.samples_of(shard)].astype("<i4"),
    }
    with replacing(shard_path(folder, shard)) as draft:
        draft.write_bytes(save(dict(tensors), shard_identity(plan, shard)))


def inspect_shard(folder: Path, plan: CaptionedPlan, shard: int, bucket_of: np.ndarray) -> list[int] | None:
    """The replaced samples of a sound shard, or `None` if it has to be written."""
    try:
        with safe_open(shard_path(folder, shard), "np") as file:
            if file.metadata() != shard_identity(plan, shard):
                return None
            records, ends, checksums, replaced, buckets = map(
                file.get_tensor, ("records", "ends", "crc32", "replaced", "buckets")
            )
    except (OSError, SafetensorError):
        return None
    if not np.array_equal(buckets, bucket_of[plan.samples_of(shard)]):  # An image has changed its shape.
        return None
    if [zlib.crc32(record.data) for record in np.split(records, ends)[:-1]] != checksums.tolist():
        return None
    return (plan.samples_of(shard).start + np.flatnonzero(replaced)).tolist()
