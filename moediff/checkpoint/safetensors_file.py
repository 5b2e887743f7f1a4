"""Reading and writing a safetensors file by range.

The library writes only tensors that are all in memory. It reads through a memory map, whose pages count in
the process's resident memory for as long as the file is open.
"""

import json
import math
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
LENGTH_BYTES = 8  # A file begins with the length of its JSON header.
MAX_HEADER_BYTES = 100_000_000  # The library has the same limit.


class DamagedFileError(OSError):
    """The file is no safetensors file, or is not as long as its header says."""


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class SafetensorsFile:
    """The file stays open while this object lives, so it can still be read after it has been deleted."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.tensors: dict[str, TensorType] = {}
        self._offsets: dict[str, int] = {}
        try:
            self._read_header()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedFileError("its header is invalid") from error

    def read(self, key: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor, in the file's dtype.

        An empty range may lie anywhere: a rank that holds only padding has one past the end.
        """
        if key not in self.tensors or (start < stop and stop > self.tensors[key].size):
            raise DamagedFileError(f"it lacks all or part of {key}")
        values = torch.empty(stop - start, dtype=self.tensors[key].dtype, device="cpu")
        rest = values.view(torch.uint8).numpy().data
        position = self._offsets[key] + start * values.element_size()
        while len(rest):
            if not (count := os.preadv(self._descriptor, [rest], position)):
                raise DamagedFileError("it is cut short")
            rest, position = rest[count:], position + count
        return values

    def _read_header(self) -> None:
        length = int.from_bytes(os.pread(self._descriptor, LENGTH_BYTES, 0), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(length)
        header = json.loads(os.pread(self._descriptor, length, LENGTH_BYTES))
        header.pop("__metadata__", None)
        first, position = LENGTH_BYTES + length, 0
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in DTYPES:
                raise DamagedFileError(f"{key} has the unknown dtype {entry['dtype']}")
            kind = TensorType(tuple(entry["shape"]), DTYPES[entry["dtype"]])
            is_shape = all(isinstance(side, int) and side >= 0 for side in kind.shape)
            if not is_shape or entry["data_offsets"] != [position, position + kind.nbytes]:
                raise ValueError(key)
            self.tensors[key], self._offsets[key] = kind, first + position
            position += kind.nbytes
        if (size := os.fstat(self._descriptor).st_size) != first + position:
            raise DamagedFileError(f"it has {size:,} bytes, and its header describes {first + position:,}")


def write_safetensors(
    path: Path, tensors: Mapping[str, TensorType], chunks: Callable[[str], Iterable[Tensor]]
) -> None:
    """`chunks(name)` yields the consecutive parts of the flattened tensor, in its dtype."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    # With the widest elements first, every tensor is aligned in the file.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name in names:
        kind = tensors[name]
        offsets = [position, position := position + kind.nbytes]
        header[name] = {"dtype": codes[kind.dtype], "shape": kind.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for name in names:
            for chunk in chunks(name):
                file.write(chunk.detach().cpu().contiguous().view(torch.uint8).numpy().data)
        assert file.tell() == LENGTH_BYTES + len(text) + position
        file.flush()
        os.fsync(file.fileno())  # Another host may publish the folder, and cannot flush this one's cache.
