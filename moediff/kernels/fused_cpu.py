"""The fused CPU backend: torch's matmuls around the C++ kernels in csrc/."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from moediff.kernels.backend import NORM_EPSILON
from moediff.kernels.extension import load_extension
from moediff.kernels.fused import FusedBlockBackend
from moediff.kernels.plan import RoutingPlan
from moediff.kernels.routing import NativeRouting
from moediff.kernels.weights import Weights

native = torch.ops.moediff_cpu


class FusedCpuBackend(FusedBlockBackend):
    name = "fused_cpu"
    counts_rows = True

    def __init__(self) -> None:
        load_extension("mlp_cpu")
        load_extension("block_cpu")
        load_extension("rotary_cpu")
        super().__init__(NativeRouting(torch.device("cpu")))

    def activate(self, h: Tensor, bias: Tensor | None, swiglu: bool) -> Tensor:
        hidden = h.new_empty(len(h), h.shape[1] // 2 if swiglu else h.shape[1])
        native.activate(h, bias, hidden)
        return hidden

    def activate_backward(self, h: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        dh = torch.empty_like(h)
        native.activate_backward(h, None, u, dh, h.new_empty(len(h), dtype=torch.float32))
        return dh, u

    def experts_forward(
        self, x: Tensor, plan: RoutingPlan, weights: Weights, base: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        h, y_rows = _expert_rows(x, plan, weights)
        return self.routing.sum_slots(y_rows, plan.slots, plan.gate, base), h

    def experts_backward(
        self, dy: Tensor, x: Tensor, h: Tensor | None, plan: RoutingPlan, stored: Weights, is_frozen: bool
    ) -> tuple[Tensor, Tensor, Weights | None]:
        weights = _contiguous(stored.to(x.dtype))
        if h is None:
            h, _ = _expert_rows(x, plan, weights)
        dx_rows, d_gate = x.new_empty(len(plan.token), x.shape[1]), torch.zeros_like(plan.gate)
        d_weights = [None if is_frozen or tensor is None else torch.empty_like(tensor) for tensor in weights]
        inputs = dy, x, h, plan.token, plan.gate, plan.offsets, weights.up, weights.down, weights.down_bias
        native.experts_backward(*inputs, dx_rows, d_gate, *d_weights)
        dx = self.routing.sum_slots(dx_rows, plan.slots, None, None)
        return dx, d_gate, None if is_frozen else Weights._make(d_weights)

    def apply_experts(self, rows: Tensor, matrices: Tensor, plan: RoutingPlan) -> Tensor:
        product = rows.new_empty(len(rows), matrices.shape[2])
        for matrix, (start, stop) in zip(matrices, pairwise(plan.offsets.tolist()), strict=True):
            torch.mm(rows[start:stop], matrix, out=product[start:stop])
        return product

    def sum_outer_products(self, left: Tensor, right: Tensor, plan: RoutingPlan) -> Tensor:
        sums = left.new_empty(len(plan.offsets) - 1, left.shape[1], right.shape[1])
        for total, (start, stop) in zip(sums, pairwise(plan.offsets.tolist()), strict=True):
            torch.mm(left[start:stop].t(), right[start:stop], out=total)
        return sums

    def modulate_forward(
        self, stream: Tensor, shift: Tensor, scale: Tensor, gain: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        out = torch.empty_like(stream, dtype=dtype)
        native.modulate(stream, shift, scale, _in_fp32(gain), NORM_EPSILON, out)
        return out

    def modulate_backward(
        self, dy: Tensor, stream: Tensor, scale: Tensor, gain: Tensor | None
    ) -> list[Tensor]:
        d_stream, d_shift, d_factor = (
            torch.empty_like(stream),
            torch.zeros_like(scale),
            torch.zeros_like(scale),
        )
        native.modulate_backward(dy, stream, scale, _in_fp32(gain), NORM_EPSILON, d_stream, d_shift, d_factor)
        if gain is None:
            return [d_stream, d_shift, d_factor]
        return [d_stream, d_shift, d_factor * gain, d_factor.addcmul(d_factor, scale).sum(0)]

    def add_gated_forward(self, stream: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
        out = torch.empty_like(stream)
        native.add_gated(stream, gate, branch, out)
        return out

    def add_gated_backward(self, dy: Tensor, gate: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        gradients = torch.zeros_like(gate), torch.empty_like(branch)
        native.add_gated_backward(dy, gate, branch, *gradients)
        return gradients

    def rotate_forward(
        self, qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, angles: Tensor | None
    ) -> Tensor:
        out = qkv.new_empty(3, *qkv.shape[:2], *qkv.shape[3:])
        native.rotate(qkv, _in_fp32(query_gain), _in_fp32(key_gain), angles, NORM_EPSILON, out)
        return out

    def rotate_backward(
        self,
        grads: Sequence[Tensor],
        qkv: Tensor | None,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        angles: Tensor | None,
    ) -> list[Tensor]:
        samples, length, heads, width = grads[0].shape
        d_qkv = grads[0].new_empty(samples, length, 3, heads, width)
        parts = None if query_gain is None else d_qkv.new_zeros(samples, 2, width, dtype=torch.float32)
        gains = _in_fp32(query_gain), _in_fp32(key_gain)
        native.rotate_backward(*grads, qkv, *gains, angles, NORM_EPSILON, d_qkv, parts)
        return [d_qkv] if parts is None else [d_qkv, parts.sum(0)]


def _in_fp32(gain: Tensor | None) -> Tensor | None:
    return None if gain is None else gain.float()


def _expert_rows(x: Tensor, plan: RoutingPlan, weights: Weights) -> tuple[Tensor, Tensor]:
    """Each row's pre-activation [R, H] and output [R, D]."""
    h, y_rows = x.new_empty(len(plan.token), weights.up.shape[1]), x.new_empty(len(plan.token), x.shape[1])
    native.experts_forward(x, plan.token, plan.offsets, *_contiguous(weights), h, y_rows)
    return h, y_rows


def _contiguous(weights: Weights) -> Weights:
    return Weights._make(None if tensor is None else tensor.contiguous() for tensor in weights)
