"""The grouped matmuls. Consecutive programs share a row tile, and so find it in cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moediff.kernels.plan import RoutingPlan
from moediff.kernels.triton.activation import gelu, silu, through_activation
from moediff.kernels.triton.sums import sum_tiles
from moediff.kernels.triton.tiles import (
    Integer,
    Pointer,
    expert_arguments,
    find_tile,
    multiply_add,
    row_tiles,
    source_rows,
    tile_for,
    tile_product,
)
from moediff.kernels.weights import Weights


@triton.jit(do_not_specialize=["num_experts"])
def _project(
    x: Pointer, token: Pointer, matrices: Pointer, bias: Pointer, out: Pointer, hidden: Pointer,
    depth: Integer, width: Integer, column_stride: Integer, depth_stride: Integer, offsets: Pointer,
    num_experts: Integer,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """out = x[token]·matrix + bias, and if asked for, hidden = GELU(out)."""
    column_tiles = tl.cdiv(width, COLUMNS)
    expert, start, stop = find_tile(tl.program_id(0) // column_tiles, offsets, num_experts, EXPERTS, ROWS)
    if start == stop:
        return
    rows = start + tl.arange(0, ROWS)
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    matrix_columns = matrices + expert * depth * width + columns * column_stride
    x_rows = x + source_rows(rows, stop, token) * depth
    total = tile_product(x_rows, matrix_columns, columns < width, depth, depth_stride, DEPTH)
    if bias is not None:
        total += tl.load(bias + expert * width + columns, columns < width, 0).to(tl.float32)[None, :]
    place = rows.to(tl.int64)[:, None] * width + columns[None, :]
    mask = (rows < stop)[:, None] & (columns < width)[None, :]
    tl.store(out + place, total, mask)
    if hidden is not None:
        tl.store(hidden + place, gelu(total)[0], mask)


@triton.jit(do_not_specialize=["num_experts"])
def _project_swiglu(
    x: Pointer, token: Pointer, matrices: Pointer, bias: Pointer, out: Pointer, hidden: Pointer,
    depth: Integer, width: Integer, offsets: Pointer, num_experts: Integer,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's columns alternate between the matrix's two halves, so one product yields both factors."""
    column_tiles = tl.cdiv(width, COLUMNS // 2)
    expert, start, stop = find_tile(tl.program_id(0) // column_tiles, offsets, num_experts, EXPERTS, ROWS)
    if start == stop:
        return
    rows, first = start + tl.arange(0, ROWS), tl.program_id(0) % column_tiles * (COLUMNS // 2)
    unit, half = first + tl.arange(0, COLUMNS) // 2, tl.arange(0, COLUMNS) % 2
    line = (2 * expert + half) * width + unit
    total = tile_product(
        x + source_rows(rows, stop, token) * depth, matrices + line * depth, unit < width, depth, 1, DEPTH
    )
    if bias is not None:
        total += tl.load(bias + line, unit < width, 0).to(tl.float32)[None, :]
    opening, factor = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))

    columns, row_start = first + tl.arange(0, COLUMNS // 2), rows.to(tl.int64)[:, None] * width
    mask = (rows < stop)[:, None] & (columns < width)[None, :]
    tl.store(out + 2 * row_start + columns[None, :], opening, mask)
    tl.store(out + 2 * row_start + width + columns[None, :], factor, mask)
    tl.store(hidden + row_start + columns[None, :], silu(opening)[0] * factor, mask)


@triton.jit(do_not_specialize=["num_rows", "num_experts"])
def _hidden_backward(
    dy: Pointer, token: Pointer, gate: Pointer, down: Pointer, h: Pointer, dh: Pointer,
    gated_hidden: Pointer, d_gate_parts: Pointer, d_bias_parts: Pointer, num_rows: Integer, depth: Integer,
    width: Integer, offsets: Pointer, num_experts: Integer,
    SWIGLU: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    column_tiles = tl.cdiv(width, COLUMNS)
    tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    expert, start, stop = find_tile(tile, offsets, num_experts, EXPERTS, ROWS)
    if start == stop:
        return
    rows, columns = start + tl.arange(0, ROWS), column_tile * COLUMNS + tl.arange(0, COLUMNS)
    dy_rows = dy + source_rows(rows, stop, token) * depth
    u = tile_product(dy_rows, down + expert * depth * width + columns, columns < width, depth, width, DEPTH)

    row_exists, rows = rows < stop, rows.to(tl.int64)
    mask = row_exists[:, None] & (columns < width)[None, :]
    gates = tl.load(gate + rows, row_exists, 0)[:, None]
    if d_bias_parts is not None:
        d_bias_parts += tile.to(tl.int64) * width * (1 + SWIGLU)
    hidden = through_activation(h, dh, rows, columns, mask, width, u * gates, d_bias_parts, SWIGLU)
    tl.store(gated_hidden + rows[:, None] * width + columns[None, :], hidden * gates, mask)
    tl.store(d_gate_parts + column_tile.to(tl.int64) * num_rows + rows, tl.sum(u * hidden, 1), row_exists)


@triton.jit
def _weight_gradient(
    left: Pointer, left_token: Pointer, right: Pointer, right_token: Pointer, out: Pointer, height: Integer,
    width: Integer, offsets: Pointer,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums a tile over all of an expert's rows. An idle expert gets zeros."""
    expert, column_tiles = tl.program_id(1), tl.cdiv(width, COLUMNS)
    lines = tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    stop = tl.load(offsets + expert + 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.load(offsets + expert), stop, DEPTH):
        rows = start + tl.arange(0, DEPTH)
        a = left + source_rows(rows, stop, left_token)[:, None] * height + lines[None, :]
        b = right + source_rows(rows, stop, right_token)[:, None] * width + columns[None, :]
        a = tl.load(a, (rows < stop)[:, None] & (lines < height)[None, :], 0)
        b = tl.load(b, (rows < stop)[:, None] & (columns < width)[None, :], 0)
        total = multiply_add(tl.trans(a), b, total)
    place = (expert.to(tl.int64) * height + lines)[:, None] * width + columns[None, :]
    tl.store(out + place, total, (lines < height)[:, None] & (columns < width)[None, :])


def project(
    x: Tensor,
    plan: RoutingPlan,
    matrices: Tensor,
    bias: Tensor | None = None,
    token: Tensor | None = None,
    hidden: Tensor | None = None,
) -> Tensor:
    """[R, A] × [E, A, B] → [R, B], each row by its own expert's matrix. Spare rows stay unwritten."""
    tile, (_, depth, width) = tile_for("project", x.dtype), matrices.shape
    out = x.new_empty(len(plan.token), width)
    _project[(row_tiles(plan, tile.ROWS) * triton.cdiv(width, tile.COLUMNS),)](
        x, token, matrices, bias, out, hidden, depth, width, matrices.stride(2), matrices.stride(1),
        **expert_arguments(plan), **tile._asdict(),
    )  # fmt: skip
    return out


def project_up(x: Tensor, plan: RoutingPlan, weights: Weights) -> tuple[Tensor, Tensor]:
    """From tokens [N, D] to h [R, H] and its activation [R, W]."""
    width = weights.down.shape[2]
    hidden = x.new_empty(len(plan.token), width)
    if not weights.swiglu:
        return project(x, plan, weights.up.mT, weights.up_bias, plan.token, hidden), hidden
    tile, h = tile_for("project", x.dtype), x.new_empty(len(plan.token), 2 * width)
    _project_swiglu[(row_tiles(plan, tile.ROWS) * triton.cdiv(2 * width, tile.COLUMNS),)](
        x, plan.token, weights.up, weights.up_bias, h, hidden, x.shape[1], width,
        **expert_arguments(plan), **tile._asdict(),
    )  # fmt: skip
    return h, hidden


def hidden_backward(
    dy: Tensor, h: Tensor, plan: RoutingPlan, weights: Weights
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return dh, gate·a, <u, a> and, if there is a bias, db_up."""
    tile = tile_for("hidden backward", dy.dtype)
    num_rows, (_, size, width) = len(plan.token), weights.down.shape
    tiles, column_tiles = row_tiles(plan, tile.ROWS), triton.cdiv(width, tile.COLUMNS)
    dh, gated_hidden = torch.empty_like(h), h.new_empty(num_rows, width)
    d_gate_parts = plan.gate.new_zeros(column_tiles, num_rows)
    d_bias_parts = None if weights.up_bias is None else plan.gate.new_empty(tiles, h.shape[1])
    _hidden_backward[(tiles * column_tiles,)](
        dy, plan.token, plan.gate, weights.down, h, dh, gated_hidden, d_gate_parts, d_bias_parts,
        num_rows, size, width, SWIGLU=weights.swiglu, **expert_arguments(plan), **tile._asdict(),
    )  # fmt: skip
    d_bias = None if d_bias_parts is None else sum_tiles(d_bias_parts, plan, tile.ROWS)
    return dh, gated_hidden, d_gate_parts.sum(0), d_bias


def weight_gradient(
    left: Tensor,
    left_token: Tensor | None,
    right: Tensor,
    right_token: Tensor | None,
    offsets: Tensor,
    like: Tensor,
) -> Tensor:
    """[R, A] and [R, B] → [E, A, B], summed over each expert's rows.

    A side that has token indices is gathered by them.
    """
    tile, (experts, height, width) = tile_for("weight gradient", left.dtype), like.shape
    out = like.new_empty(like.shape)
    _weight_gradient[triton.cdiv(height, tile.ROWS) * triton.cdiv(width, tile.COLUMNS), experts](
        left, left_token, right, right_token, out, height, width, offsets, **tile._asdict()
    )
    return out
