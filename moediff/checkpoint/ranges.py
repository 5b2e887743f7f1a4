"""Range readers, and working through a tensor of any size in bounded memory."""

from collections.abc import Callable, Iterator

from torch import Tensor

# (name, start, stop) → those elements of the whole, flattened tensor of that name.
RangeReader = Callable[[str, int, int], Tensor]

# 32 MiB in fp32. Some readers make a whole matrix for any part of it, so smaller chunks would repeat work.
CHUNK_ELEMENTS = 2**23


def chunk_bounds(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + CHUNK_ELEMENTS, stop)) for low in range(start, stop, CHUNK_ELEMENTS))


def read_chunks(read: RangeReader, name: str, size: int) -> Iterator[Tensor]:
    """All `size` elements of the tensor `name`, a chunk at a time."""
    return (read(name, low, high) for low, high in chunk_bounds(0, size))


def read_into(target: Tensor, read: RangeReader, name: str, start: int = 0) -> None:
    """Fill the flat `target`, of any dtype and on any device, with the elements from `start` on."""
    for low, high in chunk_bounds(start, start + len(target)):
        target[low - start : high - start].copy_(read(name, low, high))
