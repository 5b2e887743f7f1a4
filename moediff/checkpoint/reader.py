"""Reading any range of any tensor from a checkpoint, whatever layout wrote it."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moediff.checkpoint.folders import list_checkpoints
from moediff.checkpoint.manifest import StoredRange, damaged, read_manifest, tensor_checksum
from moediff.errors import DamagedCheckpointError
from moediff.files import require_utf8

# (name, start, stop) → those elements of the whole, flattened tensor of that name.
RangeReader = Callable[[str, int, int], Tensor]


def reader_of(tensors: Mapping[str, Tensor]) -> RangeReader:
    return lambda name, start, stop: tensors[name].flatten()[start:stop]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        require_utf8(folder)
        self.folder = folder
        manifest = read_manifest(folder)
        self.run, self.tensors = manifest.run, manifest.tensors
        self._open_files: dict[str, Any] = {}

    def read(self, key: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor. Every range that is touched is verified."""
        parts, position = [], start
        ranges = self.tensors[key].ranges if key in self.tensors else []
        for stored in sorted(ranges, key=lambda stored: stored.start):
            if stored.start <= position < min(stored.stop, stop):
                parts.append(self._load(key, stored)[position - stored.start : stop - stored.start])
                position += len(parts[-1])
        if position != stop:
            raise damaged(self.folder, f"it lacks {key} from element {position} on")
        return torch.cat(parts)

    def read_whole(self, key: str) -> Tensor:
        if key not in self.tensors:
            raise damaged(self.folder, f"it lacks {key}")
        shape = self.tensors[key].shape
        return self.read(key, 0, math.prod(shape)).view(shape)

    def constants(self, *prefixes: str) -> dict[str, Tensor]:
        """All, or those whose names begin with one of `prefixes`."""
        wanted = tuple(f"constants/{prefix}" for prefix in prefixes or [""])
        keys = (key for key in self.tensors if key.startswith(wanted))
        return {key.removeprefix("constants/"): self.read_whole(key) for key in keys}

    def _load(self, key: str, stored: StoredRange) -> Tensor:
        try:
            if stored.file not in self._open_files:
                self._open_files[stored.file] = safe_open(self.folder / stored.file, "pt")
            values = self._open_files[stored.file].get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise damaged(self.folder, f"cannot read {stored.file} ({error})") from error
        if tensor_checksum(values) != stored.crc32:
            raise damaged(self.folder, f"{key} in {stored.file} does not match its checksum")
        return values


def readable_checkpoints(run: Path) -> Iterator[Checkpoint]:
    """Newest first. Those with a damaged manifest are passed over: resuming reports them."""
    for folder in reversed(list_checkpoints(run)):
        try:
            checkpoint = Checkpoint(folder)
        except DamagedCheckpointError:
            continue
        yield checkpoint
