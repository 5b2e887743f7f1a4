"""Backends around torch's `grouped_mm`: one product for all experts, with static shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.kernels.fused import FusedBackend
from moediff.kernels.plan import RoutingPlan
from moediff.kernels.weights import Adapters, Weights, activation

ALIGNMENT = 8  # grouped_mm wants strides in multiples of 16 bytes, which is 8 elements of 16 bits.


class GroupedMmBackend(FusedBackend):
    """With `TorchRouting` it is plain torch operations, so it runs on any device and needs no compiler."""

    name = "grouped_mm"

    def experts(
        self,
        x: Tensor,
        plan: RoutingPlan,
        weights: Weights,
        base: Tensor | None = None,
        sparse: bool = False,
        adapters: Adapters | None = None,
    ) -> Tensor:
        # Both passes then work on the padded plan, which autograd keeps between them.
        return super().experts(x, _pad_groups(plan), weights, base, sparse, adapters)

    def activate(self, h: Tensor, bias: Tensor | None, swiglu: bool) -> Tensor:
        return activation(h if bias is None else h.add_(bias), swiglu)

    def activate_backward(self, h: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        if h.shape == u.shape:
            return torch.ops.aten.gelu_backward(u, h, approximate="tanh"), activation(h, swiglu=False)
        gate, value = h.chunk(2, dim=1)
        opening = F.silu(gate)
        return torch.cat([torch.ops.aten.silu_backward(u * value, gate), u * opening], dim=1), opening * value

    def experts_forward(
        self, x: Tensor, plan: RoutingPlan, weights: Weights, base: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ends, expert = _groups(plan)
        h = _project(self.routing.gather_rows(x, plan.token), weights.up, weights.up_bias, ends, expert)
        y_rows = _project(activation(h, weights.swiglu), weights.down, weights.down_bias, ends, expert)
        return self.routing.sum_slots(y_rows, plan.slots, plan.gate, base), h

    def experts_backward(
        self, dy: Tensor, x: Tensor, h: Tensor | None, plan: RoutingPlan, stored: Weights, is_frozen: bool
    ) -> tuple[Tensor, Tensor, Weights | None]:
        weights, (ends, expert) = stored.to(x.dtype), _groups(plan)
        dy_rows = self.routing.gather_rows(dy, plan.token)
        if h is None or not is_frozen:
            x_rows = self.routing.gather_rows(x, plan.token)
        if h is None:
            h = _project(x_rows, weights.up, weights.up_bias, ends, expert)
        u, gate = _apply_experts(dy_rows, weights.down, ends), plan.gate.unsqueeze(1)
        dh, hidden = self.activate_backward(h, u)
        d_gate = (u * hidden).sum(1, dtype=torch.float32)
        if weights.down_bias is not None:
            d_gate += weights.down_bias.index_select(0, expert).mul_(dy_rows).sum(1, dtype=torch.float32)
        dx = self.routing.sum_slots(_apply_experts(dh.mul_(gate), weights.up, ends), plan.slots, None, None)
        if is_frozen:
            return dx, d_gate, None

        d_up_bias = d_down_bias = None
        if weights.up_bias is not None:
            d_up_bias = _sum_outer_products(dh, dh.new_ones(len(dh), ALIGNMENT), ends).select(2, 0)
        if weights.down_bias is not None:
            gates = dy.new_empty(len(gate), ALIGNMENT).copy_(gate)
            d_down_bias = _sum_outer_products(dy_rows, gates, ends).select(2, 0)
        d_up = _sum_outer_products(dh, x_rows, ends)
        d_down = _sum_outer_products(dy_rows, hidden.mul_(gate), ends)
        return dx, d_gate, Weights(d_up, d_up_bias, d_down, d_down_bias)

    def apply_experts(self, rows: Tensor, matrices: Tensor, plan: RoutingPlan) -> Tensor:
        return _apply_experts(rows, matrices, plan.offsets[1:])

    def sum_outer_products(self, left: Tensor, right: Tensor, plan: RoutingPlan) -> Tensor:
        return _sum_outer_products(left, right, plan.offsets[1:])


class FusedCudaBackend(GroupedMmBackend):
    """The `grouped_mm` backend with the CUDA routing kernels of `NativeRouting`."""

    name = "fused_cuda"


def _pad_groups(plan: RoutingPlan) -> RoutingPlan:
    """Grow every group to a positive multiple of `ALIGNMENT`, with rows that read token 0 at a gate of 0.

    On GPUs an empty group can hang or give wrong gradients (pytorch issues 152668 and 172439).
    `grouped_mm` leaves the spare rows uninitialised, so nothing may sum over all rows.
    """
    rows, starts, ends = len(plan.token), plan.offsets[:-1], plan.offsets[1:]
    sizes = (ends - starts + ALIGNMENT) & -ALIGNMENT
    offsets = F.pad(sizes.cumsum(0, dtype=torch.int32), (1, 0))
    row = torch.arange(rows, device=offsets.device)
    owner = torch.searchsorted(ends, row, right=True)
    position = row + (offsets - plan.offsets)[owner]

    size = (-(-rows // ALIGNMENT) + len(sizes)) * ALIGNMENT
    gate = plan.gate.masked_fill(owner == len(sizes), 0)  # A spare row's gradient is uninitialised too.
    return RoutingPlan(
        plan.token.new_zeros(size).scatter_(0, position, plan.token),
        gate.new_zeros(size).scatter(0, position, gate),
        offsets,
        # An empty slot's index of -1 selects the appended -1.
        F.pad(position.int(), (0, 1), value=-1)[plan.slots],
    )


def _groups(plan: RoutingPlan) -> tuple[Tensor, Tensor]:
    """Where each expert's rows end [E], and each row's expert [R]. Spare rows go to the last expert."""
    row = torch.arange(len(plan.token), dtype=torch.int32, device=plan.token.device)
    return plan.offsets[1:], torch.searchsorted(plan.offsets[1:-1], row, right=True)


def _aligned(matrix: Tensor, axes: int) -> Tensor:
    """Pad the last `axes` axes with zeros, in the rare model whose widths need it."""
    if matrix.shape[-1] % ALIGNMENT or matrix.shape[-axes] % ALIGNMENT:
        return F.pad(matrix, [n for size in reversed(matrix.shape[-axes:]) for n in (0, -size % ALIGNMENT)])
    # CUDA also needs an aligned start, which 16-bit weights may lack as views into ZeRO's flat buffer.
    return matrix.clone() if matrix.storage_offset() % ALIGNMENT else matrix


def _apply_experts(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """[R, A] × [E, A, B] → [R, B], each row by its own expert's matrix."""
    product, width = F.grouped_mm(_aligned(rows, 1), _aligned(matrices, 2), offs=ends), matrices.shape[2]
    return product[:, :width].contiguous() if width % ALIGNMENT else product


def _sum_outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """[R, A] and [R, B] → [E, A, B], summed over each expert's rows."""
    product = F.grouped_mm(_aligned(left, 1).T, _aligned(right, 1), offs=ends)
    rows, columns = left.shape[1], right.shape[1]
    return product[:, :rows, :columns] if rows % ALIGNMENT or columns % ALIGNMENT else product


def _project(rows: Tensor, matrices: Tensor, bias: Tensor | None, ends: Tensor, expert: Tensor) -> Tensor:
    product = _apply_experts(rows, matrices.mT, ends)
    return product if bias is None else product.add_(bias.index_select(0, expert))
