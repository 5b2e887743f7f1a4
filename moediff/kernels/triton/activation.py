"""GELU and SwiGLU: as epilogues for the grouped products, and as kernels between cuBLAS's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moediff.kernels.triton.tiles import Block, Integer, Pointer

ROWS, COLUMNS = 8, 128


@triton.jit
def gelu(x: Block) -> tuple[Block, Block]:
    """The tanh form, written as x·sigmoid(2·sqrt(2/π)·(x + 0.044715·x³)), and its slope."""
    s = tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
    return x * s, s + x * s * (1 - s) * (1.5957691216 + 0.2140644488 * x * x)


@triton.jit
def silu(x: Block) -> tuple[Block, Block]:
    s = tl.sigmoid(x)
    return x * s, s + x * s * (1 - s)


@triton.jit
def through_activation(
    h: Pointer, dh: Pointer, rows: Block, columns: Block, mask: Block, width: Integer, d_hidden: Block,
    d_bias: Pointer,
    SWIGLU: tl.constexpr,
) -> Block:  # fmt: skip
    """Store a tile of `dh` and, if asked for, its column sums in `d_bias` [H]. Return the activation."""
    place = rows[:, None] * width * (1 + SWIGLU) + columns[None, :]
    x = tl.load(h + place, mask, 0).to(tl.float32)
    if SWIGLU:
        factor = tl.load(h + place + width, mask, 0).to(tl.float32)
        hidden, slope = silu(x)
        tl.store(dh + place + width, d_hidden * hidden, mask)
        if d_bias is not None:
            tl.store(d_bias + width + columns, tl.sum(d_hidden * hidden, 0), columns < width)
        hidden, slope = hidden * factor, slope * factor
    else:
        hidden, slope = gelu(x)
    tl.store(dh + place, d_hidden * slope, mask)
    if d_bias is not None:
        tl.store(d_bias + columns, tl.sum(d_hidden * slope, 0), columns < width)
    return hidden


@triton.jit
def _own_tile(
    num_rows: Integer, width: Integer, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[Block, Block, Block]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return rows, columns, (rows < num_rows)[:, None] & (columns < width)[None, :]


@triton.jit
def _add_bias(place: Block, mask: Block, bias: Pointer, columns: Block, column_exists: Block) -> Block:
    """Add the `columns` of `bias`, if there is one, to a tile in place. Return the tile in fp32."""
    x = tl.load(place, mask, 0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, column_exists, 0).to(tl.float32)[None, :]
        tl.store(place, x, mask)
    return x


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    h: Pointer, bias: Pointer, hidden: Pointer, num_rows: Integer, width: Integer,
    SWIGLU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, mask = _own_tile(num_rows, width, ROWS, COLUMNS)
    place = h + rows[:, None] * width * (1 + SWIGLU) + columns[None, :]
    x = _add_bias(place, mask, bias, columns, columns < width)
    if SWIGLU:
        value = silu(x)[0] * _add_bias(place + width, mask, bias, width + columns, columns < width)
    else:
        value = gelu(x)[0]
    tl.store(hidden + rows[:, None] * width + columns[None, :], value, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _activate_backward(
    h: Pointer, u: Pointer, dh: Pointer, num_rows: Integer, width: Integer,
    SWIGLU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns, mask = _own_tile(num_rows, width, ROWS, COLUMNS)
    place = u + rows[:, None] * width + columns[None, :]
    d_hidden = tl.load(place, mask, 0).to(tl.float32)
    hidden = through_activation(h, dh, rows, columns, mask, width, d_hidden, None, SWIGLU)
    tl.debug_barrier()  # Other threads may have yet to read `u`.
    tl.store(place, hidden, mask)


def activate(h: Tensor, bias: Tensor | None, swiglu: bool) -> Tensor:
    hidden = h.new_empty(len(h), h.shape[1] // 2 if swiglu else h.shape[1])
    _activate[_grid(hidden)](h, bias, hidden, *hidden.shape, swiglu, ROWS, COLUMNS)
    return hidden


def activate_backward(h: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    dh = torch.empty_like(h)
    _activate_backward[_grid(u)](h, u, dh, *u.shape, h.shape != u.shape, ROWS, COLUMNS)
    return dh, u


def _grid(hidden: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(hidden), ROWS), triton.cdiv(hidden.shape[1], COLUMNS)
