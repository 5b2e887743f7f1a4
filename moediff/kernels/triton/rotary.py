"""QK-norm and RoPE, in the same pass that splits the projection into query, key and value.

A row is one head of one token. Each program handles the query, key and value of `ROWS` consecutive rows.
A head's width is a compile-time constant, because Triton would otherwise load XL's 72 features one by one.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from moediff.kernels.triton.stream import EPSILON
from moediff.kernels.triton.tiles import MAX_REGISTERS, Block, Integer, Pointer

TILE_VALUES, WARPS = 2048, 8


@triton.jit
def _own_rows(
    num_rows: Integer, heads: Integer, angle_rows: Integer,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[Block, Block, Block, Block]:  # fmt: skip
    """The tile's offsets in a query [B, T, heads, d], in `qkv` and in the angles, and its mask."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, columns = rows // heads, tl.arange(0, COLUMNS)[None, :]
    place = rows.to(tl.int64) * WIDTH + columns
    joined_place = place + tokens.to(tl.int64) * 2 * heads * WIDTH
    angle_place = (tokens % angle_rows).to(tl.int64) * WIDTH + columns
    return place, joined_place, angle_place, (rows < num_rows) & (columns < WIDTH)


@triton.jit
def _pairs(x: Block) -> tuple[Block, Block]:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _turn(x: Block, angles: Pointer, angle_place: Block, mask: Block, SIGN: tl.constexpr) -> Block:
    """Turn each pair of features by its angle, if there are angles. A `SIGN` of -1 turns them back."""
    if angles is not None:
        cos, sin = _pairs(tl.load(angles + angle_place, mask, 0))
        even, odd = _pairs(x)
        x = tl.interleave(even * cos - SIGN * odd * sin, SIGN * even * sin + odd * cos)
    return x


@triton.jit
def _inverse_rms(x: Block, WIDTH: tl.constexpr) -> Block:
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPSILON)[:, None]


@triton.jit
def _load_gain(gain: Pointer, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    columns = tl.arange(0, COLUMNS)
    return tl.load(gain + columns, columns < WIDTH, 0).to(tl.float32)[None, :]


@triton.jit
def _load_normalised(pointers: Block, mask: Block, gain: Pointer, WIDTH: tl.constexpr) -> Block:
    x = tl.load(pointers, mask, 0).to(tl.float32)
    if gain is not None:
        x *= _inverse_rms(x, WIDTH) * _load_gain(gain, WIDTH, x.shape[1])
    return x


@triton.jit
def _norm_backward(
    grad: Block, pointers: Block, mask: Block, gain: Pointer, d_gain: Pointer, WIDTH: tl.constexpr
) -> Block:
    """Return the gradient of the norm's input, and store this tile's share of the gain's."""
    x, columns = tl.load(pointers, mask, 0).to(tl.float32), tl.arange(0, grad.shape[1])
    inverse_rms = _inverse_rms(x, WIDTH)
    unit, d_unit = x * inverse_rms, grad * _load_gain(gain, WIDTH, grad.shape[1])
    tl.store(d_gain + columns, tl.sum(grad * unit, 0), columns < WIDTH)
    return (d_unit - unit * tl.sum(d_unit * unit, 1)[:, None] / WIDTH) * inverse_rms


@triton.jit(do_not_specialize=["num_rows", "angle_rows"])
def _rotate(
    qkv: Pointer, query_gain: Pointer, key_gain: Pointer, out: Pointer, angles: Pointer, num_rows: Integer,
    heads: Integer, angle_rows: Integer,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place, joined_place, angle_place, mask = _own_rows(num_rows, heads, angle_rows, WIDTH, ROWS, COLUMNS)
    part_size = num_rows.to(tl.int64) * WIDTH
    query = _load_normalised(qkv + joined_place, mask, query_gain, WIDTH)
    tl.store(out + place, _turn(query, angles, angle_place, mask, 1), mask)
    key = _load_normalised(qkv + heads * WIDTH + joined_place, mask, key_gain, WIDTH)
    tl.store(out + part_size + place, _turn(key, angles, angle_place, mask, 1), mask)
    tl.store(out + 2 * part_size + place, tl.load(qkv + 2 * heads * WIDTH + joined_place, mask), mask)


@triton.jit(do_not_specialize=["num_rows", "angle_rows"])
def _rotate_backward(
    d_query: Pointer, d_key: Pointer, d_value: Pointer, qkv: Pointer, query_gain: Pointer, key_gain: Pointer,
    d_qkv: Pointer, d_gain_parts: Pointer, angles: Pointer, num_rows: Integer, heads: Integer,
    angle_rows: Integer,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place, joined_place, angle_place, mask = _own_rows(num_rows, heads, angle_rows, WIDTH, ROWS, COLUMNS)
    for part in tl.static_range(2):
        grad = tl.load((d_key if part else d_query) + place, mask, 0).to(tl.float32)
        grad = _turn(grad, angles, angle_place, mask, -1)
        if query_gain is not None:
            d_gain = d_gain_parts + (2 * tl.program_id(0).to(tl.int64) + part) * WIDTH
            gain = key_gain if part else query_gain
            grad = _norm_backward(grad, qkv + joined_place, mask, gain, d_gain, WIDTH)
        tl.store(d_qkv + joined_place, grad, mask)
        joined_place += heads * WIDTH
    tl.store(d_qkv + joined_place, tl.load(d_value + place, mask), mask)


def rotate(qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, angles: Tensor | None) -> Tensor:
    shape = qkv.shape[:2] + qkv.shape[3:]
    out = qkv.new_empty(3, *shape)
    _launch(_rotate, shape, angles, qkv, query_gain, key_gain, out)
    return out


def rotate_backward(
    grads: Sequence[Tensor],
    qkv: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    angles: Tensor | None,
) -> list[Tensor]:
    samples, length, heads, width = shape = grads[0].shape
    d_qkv = grads[0].new_empty(samples, length, 3, heads, width)
    parts = None if query_gain is None else d_qkv.new_empty(_tiling(shape)[0], 2, width, dtype=torch.float32)
    _launch(_rotate_backward, shape, angles, *grads, qkv, query_gain, key_gain, d_qkv, parts)
    return [d_qkv] if parts is None else [d_qkv, parts.sum(0)]


def _tiling(shape: Sequence[int]) -> tuple[int, int, int]:
    """For a query [B, T, heads, d], the number of programs, and the rows and columns of each one's tile."""
    samples, length, heads, width = shape
    columns = triton.next_power_of_2(width)
    rows = max(TILE_VALUES // columns, 1)
    return triton.cdiv(samples * length * heads, rows), rows, columns


def _launch(
    kernel: triton.JITFunction, shape: Sequence[int], angles: Tensor | None, *tensors: Tensor | None
) -> None:
    (samples, length, heads, width), (programs, rows, columns) = shape, _tiling(shape)
    angle_rows = length if angles is None else len(angles) * length
    kernel[(programs,)](
        *tensors, angles, samples * length * heads, heads, angle_rows, width, rows, columns,
        num_warps=WARPS, maxnreg=MAX_REGISTERS,
    )  # fmt: skip
