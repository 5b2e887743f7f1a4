"""Writing a diffusers model's weights from a range reader: one file, or shards with an index."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moediff.checkpoint.pretrained import WEIGHTS_FILE
from moediff.checkpoint.ranges import RangeReader, read_chunks
from moediff.checkpoint.safetensors_file import TensorType, write_safetensors
from moediff.errors import UserError
from moediff.files import write_json

MAX_SINGLE_FILE_BYTES = 10**10  # diffusers shards above this size too.
SHARD_BYTES = 2 * 10**9  # Each shard has one writer, so small shards keep many ranks busy.


class Share(NamedTuple):
    """One of `writers` processes that fill a folder together.

    Each writes whole files, because network file systems may mix up several hosts' writes to one file.
    """

    number: int
    writers: int

    @property
    def is_first(self) -> bool:
        return self.number == 0


EVERYTHING = Share(0, 1)


def write_weights(
    folder: Path, tensors: Mapping[str, TensorType], read: RangeReader, share: Share = EVERYTHING
) -> None:
    def chunks(name: str) -> Iterator[Tensor]:
        for values in read_chunks(read, name, tensors[name].size):
            yield _converted(values, tensors[name].dtype, name)

    files = _files(tensors)
    for file in list(files)[share.number :: share.writers]:
        write_safetensors(folder / file, files[file], chunks)
    if share.is_first and WEIGHTS_FILE not in files:
        index = {
            "metadata": {"total_size": sum(kind.nbytes for kind in tensors.values())},
            "weight_map": {name: file for file, held in files.items() for name in held},
        }
        write_json(folder / f"{WEIGHTS_FILE}.index.json", index)


def _files(tensors: Mapping[str, TensorType]) -> dict[str, Mapping[str, TensorType]]:
    if sum(kind.nbytes for kind in tensors.values()) <= MAX_SINGLE_FILE_BYTES:
        return {WEIGHTS_FILE: tensors}
    shards: list[dict[str, TensorType]] = []
    room = 0
    for name, kind in tensors.items():
        if not shards or kind.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name], room = kind, room - kind.nbytes
    stem, suffix = WEIGHTS_FILE.split(".")
    return {
        f"{stem}-{number:05d}-of-{len(shards):05d}.{suffix}": shard for number, shard in enumerate(shards, 1)
    }


def _converted(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    converted = values.to(dtype)
    if dtype == torch.float16 and converted.isinf().any() and not values.isinf().any():
        raise UserError(f"{name} has values up to {values.abs().max():.3g}, too large for fp16. Use bf16.")
    return converted
