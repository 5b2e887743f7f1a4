"""Norm + modulate and gate + residual. Each program handles `RUN` consecutive tokens of one sample."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moediff.kernels.backend import NORM_EPSILON
from moediff.kernels.triton.tiles import MAX_REGISTERS, Block, Integer, Pointer

RUN = tl.constexpr(16)
EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _own_run(length: Integer, width: Integer, COLUMNS: tl.constexpr) -> tuple[Block, Block, Block, Integer]:
    """The offsets of the first token and of its sample's modulation, the column mask, and the token count."""
    runs = tl.cdiv(length, RUN)
    sample, first = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs * RUN
    columns = tl.arange(0, COLUMNS)
    place = (sample * length + first) * width + columns
    return place, sample * width + columns, columns < width, tl.minimum(RUN, length - first)


@triton.jit
def _store_partial_sum(
    parts: Pointer, values: Block, exists: Block, width: Integer, COLUMNS: tl.constexpr
) -> None:
    tl.store(parts + tl.program_id(0).to(tl.int64) * width + tl.arange(0, COLUMNS), values, exists)


@triton.jit
def _normalise(pointers: Block, exists: Block, width: Integer, CENTRED: tl.constexpr) -> tuple[Block, Block]:
    """A layer norm is centred, and RMSNorm is not."""
    x = tl.load(pointers, exists, 0)
    if CENTRED:
        x = tl.where(exists, x - tl.sum(x) / width, 0)
    inverse_std = tl.rsqrt(tl.sum(x * x) / width + EPSILON)
    return x * inverse_std, inverse_std


@triton.jit
def _times_gain(values: Block, gain: Pointer, exists: Block) -> Block:
    if gain is not None:
        values *= tl.load(gain + tl.arange(0, values.shape[0]), exists, 0).to(tl.float32)
    return values


@triton.jit
def _modulate(
    stream: Pointer, shift: Pointer, scale: Pointer, gain: Pointer, out: Pointer, length: Integer,
    width: Integer,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place, term, exists, count = _own_run(length, width, COLUMNS)
    shifts = tl.load(shift + term, exists, 0)
    factors = _times_gain(1 + tl.load(scale + term, exists, 0), gain, exists)
    for _ in range(count):
        unit = _normalise(stream + place, exists, width, gain is None)[0]
        tl.store(out + place, unit * factors + shifts, exists)
        place += width


@triton.jit
def _modulate_backward(
    dy: Pointer, stream: Pointer, scale: Pointer, gain: Pointer, d_stream: Pointer, d_shift_parts: Pointer,
    d_scale_parts: Pointer, d_gain_parts: Pointer, length: Integer, width: Integer,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place, term, exists, count = _own_run(length, width, COLUMNS)
    factors = _times_gain(1 + tl.load(scale + term, exists, 0), gain, exists)
    d_shift, d_factor = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for _ in range(count):
        grad = tl.load(dy + place, exists, 0).to(tl.float32)
        unit, inverse_std = _normalise(stream + place, exists, width, gain is None)
        d_unit = grad * factors
        along_norm = unit * tl.sum(d_unit * unit)
        if gain is None:
            along_norm += tl.sum(d_unit)
        tl.store(d_stream + place, (d_unit - along_norm / width) * inverse_std, exists)
        d_shift += grad
        d_factor += grad * unit
        place += width
    _store_partial_sum(d_shift_parts, d_shift, exists, width, COLUMNS)
    _store_partial_sum(d_scale_parts, _times_gain(d_factor, gain, exists), exists, width, COLUMNS)
    if gain is not None:
        d_gain = d_factor * (1 + tl.load(scale + term, exists, 0))
        _store_partial_sum(d_gain_parts, d_gain, exists, width, COLUMNS)


@triton.jit
def _add_gated(
    stream: Pointer, gate: Pointer, branch: Pointer, out: Pointer, length: Integer, width: Integer,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place, term, exists, count = _own_run(length, width, COLUMNS)
    gates = tl.load(gate + term, exists, 0)
    for _ in range(count):
        values = tl.load(branch + place, exists, 0).to(tl.float32)
        tl.store(out + place, tl.load(stream + place, exists, 0) + gates * values, exists)
        place += width


@triton.jit
def _add_gated_backward(
    dy: Pointer, gate: Pointer, branch: Pointer, d_gate_parts: Pointer, d_branch: Pointer, length: Integer,
    width: Integer,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place, term, exists, count = _own_run(length, width, COLUMNS)
    gates, d_gate = tl.load(gate + term, exists, 0), tl.zeros((COLUMNS,), tl.float32)
    for _ in range(count):
        grad = tl.load(dy + place, exists, 0)
        d_gate += grad * tl.load(branch + place, exists, 0).to(tl.float32)
        tl.store(d_branch + place, grad * gates, exists)
        place += width
    _store_partial_sum(d_gate_parts, d_gate, exists, width, COLUMNS)


def modulate(stream: Tensor, shift: Tensor, scale: Tensor, gain: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(stream, dtype=dtype)
    _launch(_modulate, stream, shift, scale, gain, out)
    return out


def modulate_backward(dy: Tensor, stream: Tensor, scale: Tensor, gain: Tensor | None) -> list[Tensor]:
    d_stream, d_shift_parts, d_scale_parts = torch.empty_like(stream), _parts(stream), _parts(stream)
    d_gain_parts = None if gain is None else _parts(stream)
    _launch(_modulate_backward, dy, stream, scale, gain, d_stream, d_shift_parts, d_scale_parts, d_gain_parts)
    gradients = [d_stream, d_shift_parts.sum(1), d_scale_parts.sum(1)]
    return gradients if d_gain_parts is None else [*gradients, d_gain_parts.sum((0, 1))]


def add_gated(stream: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
    out = torch.empty_like(stream)
    _launch(_add_gated, stream, gate, branch, out)
    return out


def add_gated_backward(dy: Tensor, gate: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
    d_gate_parts, d_branch = _parts(dy), torch.empty_like(branch)
    _launch(_add_gated_backward, dy, gate, branch, d_gate_parts, d_branch)
    return d_gate_parts.sum(1), d_branch


def _parts(stream: Tensor) -> Tensor:
    samples, length, width = stream.shape
    return stream.new_empty(samples, triton.cdiv(length, RUN.value), width)


def _launch(kernel: triton.JITFunction, tokens: Tensor, *others: Tensor | None) -> None:
    samples, length, width = tokens.shape
    columns = triton.next_power_of_2(width)
    kernel[(samples * triton.cdiv(length, RUN.value),)](
        tokens,
        *others,
        length,
        width,
        columns,
        num_warps=min(max(columns // 256, 1), 16),
        maxnreg=MAX_REGISTERS,
    )
