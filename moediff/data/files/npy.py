"""Reading NumPy files, whose header gives the size of an array before it is loaded."""

from collections.abc import Callable
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype


def read_header(file: IO[bytes]) -> Header:
    """Read the header, and leave `file` positioned at the first value."""
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return Header(*read(file))


def read_floats(file: IO[bytes], name: str, check_shape: Callable[[tuple[int, ...]], None]) -> np.ndarray:
    """The array in fp32. Its shape is checked first, so that one of the wrong size is never loaded."""
    shape, _, dtype = read_header(file)
    check_shape(shape)
    if dtype.kind != "f":
        raise ValueError(f"its {name} holds {dtype} values, not floats")
    file.seek(0)
    values = npy.read_array(file, allow_pickle=False).astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    return values
