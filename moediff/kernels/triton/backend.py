"""The Triton backend, assembled from this package's kernels. The dense MLPs' products are left to cuBLAS."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moediff.kernels.fused import FusedBlockBackend
from moediff.kernels.plan import RoutingPlan
from moediff.kernels.triton import activation, products, rotary, sums
from moediff.kernels.triton import stream as stream_kernels
from moediff.kernels.weights import Weights


class TritonBackend(FusedBlockBackend):
    name = "triton"

    def combine_forward(self, rows: Tensor, slots: Tensor, base: Tensor | None) -> Tensor:
        return sums.sum_slots(rows, slots, None, base)

    def activate(self, h: Tensor, bias: Tensor | None, swiglu: bool) -> Tensor:
        return activation.activate(h, bias, swiglu)

    def activate_backward(self, h: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        return activation.activate_backward(h, u)

    def experts_forward(
        self, x: Tensor, plan: RoutingPlan, weights: Weights, base: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        h, hidden = products.project_up(x, plan, weights)
        y_rows = products.project(hidden, plan, weights.down.mT, weights.down_bias)
        return sums.sum_slots(y_rows, plan.slots, plan.gate, base), h

    def experts_backward(
        self, dy: Tensor, x: Tensor, h: Tensor | None, plan: RoutingPlan, stored: Weights, is_frozen: bool
    ) -> tuple[Tensor, Tensor, Weights | None]:
        weights = stored.to(x.dtype)
        if h is None:
            h, _ = products.project_up(x, plan, weights)
        dh, gated_hidden, d_gate, d_up_bias = products.hidden_backward(dy, h, plan, weights)
        d_down_bias = None
        if weights.down_bias is not None:
            d_down_bias = sums.down_bias_backward(dy, plan, weights.down_bias, d_gate)
        dx = sums.sum_slots(products.project(dh, plan, weights.up), plan.slots, None, None)
        if is_frozen:
            return dx, d_gate, None
        d_down = products.weight_gradient(dy, plan.token, gated_hidden, None, plan.offsets, stored.down)
        d_up = products.weight_gradient(dh, None, x, plan.token, plan.offsets, stored.up)
        return dx, d_gate, Weights(d_up, d_up_bias, d_down, d_down_bias)

    def apply_experts(self, rows: Tensor, matrices: Tensor, plan: RoutingPlan) -> Tensor:
        return products.project(rows, plan, matrices)

    def sum_outer_products(self, left: Tensor, right: Tensor, plan: RoutingPlan) -> Tensor:
        like = left.new_empty(len(plan.offsets) - 1, left.shape[1], right.shape[1])
        return products.weight_gradient(left, None, right, None, plan.offsets, like)

    def modulate_forward(
        self, stream: Tensor, shift: Tensor, scale: Tensor, gain: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return stream_kernels.modulate(stream, shift, scale, gain, dtype)

    def modulate_backward(
        self, dy: Tensor, stream: Tensor, scale: Tensor, gain: Tensor | None
    ) -> list[Tensor]:
        return stream_kernels.modulate_backward(dy, stream, scale, gain)

    def add_gated_forward(self, stream: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
        return stream_kernels.add_gated(stream, gate, branch)

    def add_gated_backward(self, dy: Tensor, gate: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        return stream_kernels.add_gated_backward(dy, gate, branch)

    def rotate_forward(
        self, qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, angles: Tensor | None
    ) -> Tensor:
        return rotary.rotate(qkv, query_gain, key_gain, angles)

    def rotate_backward(
        self,
        grads: Sequence[Tensor],
        qkv: Tensor | None,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        angles: Tensor | None,
    ) -> list[Tensor]:
        return rotary.rotate_backward(grads, qkv, query_gain, key_gain, angles)
