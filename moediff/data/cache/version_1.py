"""What differs in format 1, which had one layout for labelled and one for captioned images.

The labelled shards are also valid shards of format 2, so only their plan is converted. A captioned shard has
one tensor, `records`. Each record is a safetensors file with the sample's captions and its moments.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors.numpy import load

from moediff.data.cache.records import Captions, EncodedSample

RECORD_ENDS = "ends"  # Only the captioned shards of format 1, and their index, have this tensor.


def upgraded_json(content: dict[str, Any]) -> dict[str, Any]:
    """The content of a plan.json or a manifest.json, with the keys of format 2."""
    if "plan" in content:
        return content | {"plan": upgraded_json(content["plan"])}
    if "latent_shape" in content:
        shape = content["latent_shape"]
        added = {
            "shape": shape,
            "bucket_sizes": [content["image_shape"][1:]],
            "has_mirrored": True,
            "sample_bytes": 2 * 2 * 4 * math.prod(shape),
        }
    else:
        added = {"sample_bytes": content["record_bytes"]}
    plan = content | added
    square = plan["bucket_sizes"][len(plan["bucket_sizes"]) // 2]
    return plan | {"downscale": round(math.sqrt(math.prod(square) / math.prod(plan["shape"][1:])))}


def unpack_record(record: bytes) -> tuple[np.ndarray, Captions]:
    tensors = load(record)
    return tensors["values"], Captions.of(tensors)


def captioned_samples(shard: Mapping[str, np.ndarray]) -> list[EncodedSample] | None:
    """The samples in a captioned shard's tensors, or None if they do not match their checksums."""
    records = np.split(shard["records"], shard[RECORD_ENDS])[:-1]
    if [zlib.crc32(record.data) for record in records] != shard["crc32"].tolist():
        return None
    samples = []
    for record, bucket, was_replaced in zip(records, shard["buckets"], shard["replaced"], strict=True):
        moments, captions = unpack_record(record.tobytes())
        samples.append(EncodedSample(moments, None, captions.packed(), int(bucket), bool(was_replaced)))
    return samples
