"""The header of a NumPy file, which gives the size of an array before it is loaded."""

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
