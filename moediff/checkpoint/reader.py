"""Reading any range of any tensor from a checkpoint, whatever layout wrote it."""

import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from moediff.checkpoint.checksums import parts_checksum
from moediff.checkpoint.folders import list_checkpoints
from moediff.checkpoint.manifest import IMPORTED, StoredRange, damaged, read_manifest
from moediff.checkpoint.ranges import RangeReader, chunk_bounds
from moediff.checkpoint.safetensors_file import SafetensorsFile
from moediff.errors import DamagedCheckpointError, UserError
from moediff.files import require_utf8

MAX_OPEN_FILES = 256  # A checkpoint has a file for each rank, and a process may often open only 1,024.


def reader_of(tensors: Mapping[str, Tensor]) -> RangeReader:
    return lambda name, start, stop: tensors[name].flatten()[start:stop]


class Checkpoint:
    def __init__(self, folder: Path, names_alternative: bool = True) -> None:
        """With `names_alternative`, an error about damage also names the newest intact older checkpoint."""
        require_utf8(folder)
        self.folder, self._names_alternative = folder, names_alternative
        try:
            manifest = read_manifest(folder)
        except DamagedCheckpointError as error:
            raise self._with_alternative(error) from error
        self.run, self.tensors = manifest.run, manifest.tensors
        self._open_files: dict[str, SafetensorsFile] = {}
        self._verified: set[tuple[str, str]] = set()

    def read(self, key: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor. Every range that is touched is verified."""
        parts, position = [], start
        ranges = self.tensors[key].ranges if key in self.tensors else []
        for stored in sorted(ranges, key=lambda stored: stored.start):
            if stored.start <= position < min(stored.stop, stop):
                parts.append(self._load(key, stored, position, min(stored.stop, stop)))
                position += len(parts[-1])
        if position != stop:
            raise self._damaged(f"it lacks {key} from element {position} on")
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def read_whole(self, key: str) -> Tensor:
        if key not in self.tensors:
            raise self._damaged(f"it lacks {key}")
        shape = self.tensors[key].shape
        return self.read(key, 0, math.prod(shape)).view(shape)

    def constants(self, *prefixes: str) -> dict[str, Tensor]:
        """The stored constants whose names begin with one of `prefixes`, or all if none is given."""
        wanted = tuple(f"constants/{prefix}" for prefix in prefixes or [""])
        keys = (key for key in self.tensors if key.startswith(wanted))
        return {key.removeprefix("constants/"): self.read_whole(key) for key in keys}

    def require_tensors(
        self, shapes: Mapping[str, Sequence[int]], averaged: Iterable[str] = (), *, apart: str
    ) -> None:
        """Refuse weights other than those with these `shapes`. An EMA must cover the names in `averaged`.

        Weights whose names begin with `apart` are no part of the model.
        """
        stored = {
            key: each.shape for key, each in self.tensors.items() if key.startswith(("weights/", "ema/"))
        }
        # A missing weight is reported when it is read, but a missing EMA tensor would silently fall back to
        # the live weight.
        # Imports are exempt, because they have only the EMA tensors that their file had.
        has_ema = self.run.data_fingerprint != IMPORTED and any(key.startswith("ema/") for key in stored)
        if has_ema and (missing := [name for name in averaged if f"ema/{name}" not in stored]):
            raise self._damaged(f"it lacks ema/{missing[0]}")
        for key, shape in stored.items():
            if key.partition("/")[2].startswith(apart):
                continue
            if (wanted := shapes.get(key.partition("/")[2])) is None or list(wanted) != shape:
                has = "no such tensor" if wanted is None else list(wanted)
                raise UserError(
                    f"{self.folder} does not fit the model that it describes: it holds {key} of shape "
                    f"{shape}, and the model has {has}.\nOpen it with the code that trained it."
                )

    def _damaged(self, cause: str) -> DamagedCheckpointError:
        return self._with_alternative(damaged(self.folder, cause))

    def _with_alternative(self, error: DamagedCheckpointError) -> DamagedCheckpointError:
        siblings = list_checkpoints(self.folder.parent.parent) if self._names_alternative else []
        older = siblings[: siblings.index(self.folder)] if self.folder in siblings else []
        if whole := next(filter(_has_whole_weights, reversed(older)), None):
            return DamagedCheckpointError(
                f"{error}\nAn older one is whole. Name it in place of the run: {shlex.quote(str(whole))}"
            )
        return error

    def _load(self, key: str, stored: StoredRange, start: int, stop: int) -> Tensor:
        """A part of the `stored` range. The first time, the rest is read too, for the checksum alone."""
        try:
            file, size = self._file(stored.file), stored.stop - stored.start
            values = file.read(key, start - stored.start, stop - stored.start)
            if (key, stored.file) not in self._verified:
                parts = (file.read(key, *bounds) for bounds in chunk_bounds(0, size))
                if parts_checksum([values] if len(values) == size else parts) != stored.crc32:
                    raise self._damaged(f"{key} in {stored.file} does not match its checksum")
                self._verified.add((key, stored.file))
        except OSError as error:
            raise self._damaged(f"cannot read {stored.file} ({error})") from error
        return values

    def _file(self, name: str) -> SafetensorsFile:
        if name not in self._open_files:
            if len(self._open_files) == MAX_OPEN_FILES:
                self._open_files.popitem()
            self._open_files[name] = SafetensorsFile(self.folder / name)
        return self._open_files[name]


def _has_whole_weights(folder: Path) -> bool:
    try:
        checkpoint = Checkpoint(folder, names_alternative=False)
        for key, stored in checkpoint.tensors.items():
            if key.startswith(("weights/", "ema/", "constants/")):
                for bounds in chunk_bounds(0, math.prod(stored.shape)):
                    checkpoint.read(key, *bounds)
    except UserError:
        return False
    return True


def readable_checkpoints(run: Path) -> Iterator[Checkpoint]:
    """A run's checkpoints, newest first. Those with a damaged manifest are skipped; resuming reports them."""
    for folder in reversed(list_checkpoints(run)):
        try:
            checkpoint = Checkpoint(folder, names_alternative=False)
        except DamagedCheckpointError:
            continue
        yield checkpoint
