"""Frozen experts with low-rank adapters, from a fused backend's grouped products.

A layer computes gain ⊙ z + bias, with z = x·Wᵀ + scale·(x·Aᵀ)·Bᵀ. So W + BA is never formed, and each pass
multiplies by W once. Spare rows hold arbitrary values, so nothing here sums over all rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from moediff.kernels.plan import RoutingPlan
from moediff.kernels.weights import Adapters, LowRank, Weights, activation


@dataclass(frozen=True)
class AdaptedExperts:
    backend: Any  # A `FusedBackend`.
    plan: RoutingPlan
    weights: Weights  # In the dtype of the matmuls.
    adapters: Adapters

    def forward(self, x: Tensor, base: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the two layers' z. Only DoRA needs the second, which otherwise has no rows."""
        plan, weights, (up, down), routing = self.plan, self.weights, self.adapters, self.backend.routing
        z_up = self._project(routing.gather_rows(x, plan.token), weights.up, up)
        hidden = activation(self._finished(z_up, up, weights.up_bias), weights.swiglu)
        z_down = self._project(hidden, weights.down, down)
        y = routing.sum_slots(self._finished(z_down, down, weights.down_bias), plan.slots, plan.gate, base)
        return y, z_up, z_down if has_gain(down) else x.new_empty(0, x.shape[1])

    def backward(self, dy: Tensor, x: Tensor, z_up: Tensor | None, z_down: Tensor | None) -> list[Tensor]:
        """The gradients of `x`, the gates and the adapters' tensors. A missing z is computed again."""
        plan, weights, (up, down), routing = self.plan, self.weights, self.adapters, self.backend.routing
        x_rows, dy_rows = routing.gather_rows(x, plan.token), routing.gather_rows(dy, plan.token)
        if z_up is None:
            z_up = self._project(x_rows, weights.up, up)

        # The gate is applied after this product, because its own gradient needs the ungated result.
        dz_down = self._finished(dy_rows, down, None)
        u, d_low_down = self._project_back(dz_down, weights.down, down)
        dh, hidden = self.backend.activate_backward(self._finished(z_up, up, weights.up_bias), self._gated(u))
        d_gate = (u * hidden).sum(1, dtype=torch.float32)
        if weights.down_bias is not None:
            d_gate += (weights.down_bias.index_select(0, self._owner) * dy_rows).sum(1, dtype=torch.float32)
        dz_up = self._finished(dh, up, None)
        dx_rows, d_low_up = self._project_back(dz_up, weights.up, up)

        gradients = [routing.sum_slots(dx_rows, plan.slots, None, None), d_gate.masked_fill_(self._spare, 0)]
        if up is not None:
            gradients += self._factor_gradients(up, x_rows, dz_up, d_low_up)
        if has_gain(up):
            gradients.append(self._expert_sums(dh * z_up))
        if down is not None:
            gradients += self._factor_gradients(down, self._gated(hidden), dz_down, d_low_down)
        if has_gain(down):
            z_down = self._project(hidden, weights.down, down) if z_down is None else z_down
            gradients.append(self._expert_sums(self._gated(dy_rows * z_down)))
        return gradients

    def _project(self, rows: Tensor, matrices: Tensor, adapter: LowRank | None) -> Tensor:
        z = self._product(rows, matrices.mT)
        if adapter is not None:
            z.add_(self._product(self._product(rows, adapter.a.mT), adapter.b.mT), alpha=adapter.scale)
        return z

    def _project_back(self, dz: Tensor, matrices: Tensor, adapter: LowRank | None) -> tuple[Tensor, Any]:
        """The gradients of the layer's input and, with an adapter, of x·Aᵀ before the scale."""
        d_rows = self._product(dz, matrices)
        if adapter is None:
            return d_rows, None
        d_low = self._product(dz, adapter.b)
        return d_rows.add_(self._product(d_low, adapter.a), alpha=adapter.scale), d_low

    def _factor_gradients(self, adapter: LowRank, rows: Tensor, dz: Tensor, d_low: Tensor) -> list[Tensor]:
        sums = self.backend.sum_outer_products
        d_a, d_b = sums(d_low, rows, self.plan), sums(dz, self._product(rows, adapter.a.mT), self.plan)
        return [adapter.scale * d_a.to(adapter.a.dtype), adapter.scale * d_b.to(adapter.b.dtype)]

    def _product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return self.backend.apply_experts(rows, matrices.to(rows.dtype), self.plan)

    def _finished(self, z: Tensor, adapter: LowRank | None, bias: Tensor | None) -> Tensor:
        if adapter is not None and adapter.gain is not None:  # In 16 bits, a gain near 1 would be rounded.
            z = (z * adapter.gain.index_select(0, self._owner)).to(z.dtype)
        return z if bias is None else z + bias.index_select(0, self._owner)

    def _gated(self, rows: Tensor) -> Tensor:
        return torch.mul(rows, self.plan.gate.unsqueeze(1), out=torch.empty_like(rows))

    def _expert_sums(self, rows: Tensor) -> Tensor:
        return self.backend.sum_outer_products(rows, rows.new_ones(len(rows), 1), self.plan).squeeze(2)

    @cached_property
    def _row(self) -> Tensor:
        return torch.arange(len(self.plan.token), dtype=torch.int32, device=self.plan.token.device)

    @cached_property
    def _owner(self) -> Tensor:
        """Each row's expert. Spare rows go to the last one."""
        return torch.searchsorted(self.plan.offsets[1:-1], self._row, right=True)

    @property
    def _spare(self) -> Tensor:
        return self._row >= self.plan.offsets[-1]


def has_gain(adapter: LowRank | None) -> bool:
    return adapter is not None and adapter.gain is not None
