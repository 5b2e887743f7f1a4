"""Sums over rows, in a fixed order: each token's slots, and the gradients of the biases."""

import triton
import triton.language as tl
from torch import Tensor

from moediff.kernels.plan import RoutingPlan
from moediff.kernels.triton.tiles import (
    MAX_REGISTERS,
    Integer,
    Pointer,
    expert_arguments,
    expert_rows,
    find_tile,
    row_tiles,
    source_rows,
)

TOKENS, BIAS_ROWS, COLUMNS = 8, 32, 128


@triton.jit(do_not_specialize=["num_tokens", "slots_per_token"])
def _sum_slots(
    rows: Pointer, slots: Pointer, gate: Pointer, base: Pointer, out: Pointer, num_tokens: Integer,
    slots_per_token: Integer, width: Integer,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place = tokens[:, None] * width + columns[None, :]
    mask = (tokens < num_tokens)[:, None] & (columns < width)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    if base is not None:
        total += tl.load(base + place, mask, 0).to(tl.float32)
    for slot in range(slots_per_token):
        row = tl.load(slots + tokens * slots_per_token + slot, tokens < num_tokens, -1).to(tl.int64)
        term = tl.load(rows + row[:, None] * width + columns[None, :], mask & (row >= 0)[:, None], 0).to(
            tl.float32
        )
        if gate is not None:
            term *= tl.load(gate + row, row >= 0, 0)[:, None]
        total += term
    tl.store(out + place, total, mask)


@triton.jit(do_not_specialize=["num_experts"])
def _down_bias_backward(
    dy: Pointer, token: Pointer, gate: Pointer, bias: Pointer, d_gate: Pointer, parts: Pointer,
    width: Integer, offsets: Pointer, num_experts: Integer,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    expert, start, stop = find_tile(tile, offsets, num_experts, EXPERTS, ROWS)
    if start == stop:
        return
    rows = start + tl.arange(0, ROWS)
    dy_rows = dy + source_rows(rows, stop, token) * width
    gates, dots = tl.load(gate + rows, rows < stop, 0), tl.load(d_gate + rows, rows < stop, 0)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        grad = tl.load(dy_rows[:, None] + columns[None, :], (columns < width)[None, :], 0).to(tl.float32)
        dots += tl.sum(
            grad * tl.load(bias + expert * width + columns, columns < width, 0).to(tl.float32)[None, :], 1
        )
        tl.store(
            parts + tile.to(tl.int64) * width + columns, tl.sum(grad * gates[:, None], 0), columns < width
        )
    tl.debug_barrier()  # Other threads may have yet to read `d_gate`.
    tl.store(d_gate + rows, dots, rows < stop)


@triton.jit(do_not_specialize=["num_experts"])
def _sum_tiles(
    parts: Pointer, out: Pointer, width: Integer, offsets: Pointer, num_experts: Integer,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    expert, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    starts, stops = expert_rows(offsets, num_experts, EXPERTS)
    tiles = tl.cdiv(stops - starts, ROWS)
    begin = tl.sum(tl.where(tl.arange(0, EXPERTS) < expert, tiles, 0))
    end = tl.sum(tl.where(tl.arange(0, EXPERTS) <= expert, tiles, 0))
    total = tl.zeros((16, COLUMNS), tl.float32)
    for first in range(begin, end, 16):
        own = first + tl.arange(0, 16)
        mask = (own < end)[:, None] & (columns < width)[None, :]
        total += tl.load(parts + own.to(tl.int64)[:, None] * width + columns[None, :], mask, 0)
    tl.store(out + expert.to(tl.int64) * width + columns, tl.sum(total, 0), columns < width)


def sum_slots(rows: Tensor, slots: Tensor, gate: Tensor | None, base: Tensor | None) -> Tensor:
    out = rows.new_empty(len(slots), rows.shape[1])
    _sum_slots[triton.cdiv(len(out), TOKENS), triton.cdiv(out.shape[1], COLUMNS)](
        rows, slots, gate, base, out, *slots.shape, out.shape[1], TOKENS, COLUMNS, maxnreg=MAX_REGISTERS
    )
    return out


def down_bias_backward(dy: Tensor, plan: RoutingPlan, bias: Tensor, d_gate: Tensor) -> Tensor:
    """Add <dy, b_down> to `d_gate`, and return db_down.

    It is a separate kernel, because it would stall the loads in a matmul's loop.
    """
    parts = d_gate.new_empty(row_tiles(plan, BIAS_ROWS), dy.shape[1])
    _down_bias_backward[(len(parts),)](
        dy, plan.token, plan.gate, bias, d_gate, parts, dy.shape[1],
        **expert_arguments(plan), ROWS=BIAS_ROWS, COLUMNS=COLUMNS,
    )  # fmt: skip
    return sum_tiles(parts, plan, BIAS_ROWS)


def sum_tiles(parts: Tensor, plan: RoutingPlan, rows_per_tile: int) -> Tensor:
    """Reduce the partial sums of the row tiles to one sum for each expert."""
    out = parts.new_empty(len(plan.offsets) - 1, parts.shape[1])
    _sum_tiles[len(out), triton.cdiv(out.shape[1], COLUMNS)](
        parts, out, out.shape[1], **expert_arguments(plan), ROWS=rows_per_tile, COLUMNS=COLUMNS
    )
    return out
