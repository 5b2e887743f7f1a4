"""The reference backend: slow and obvious operations, which the other backends are tested against."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.kernels.plan import Choice, RoutingPlan, make_plan
from moediff.kernels.weights import Adapters, LowRank, Weights, activation

NORM_EPSILON = 1e-6

BACKENDS: dict[str, Any] = {}  # The backends that have been loaded, by name.


class Backend:
    """Plain operations under autograd, with a Python loop over the experts. Other backends override them.

    All operations multiply in the dtype of `x`, whatever the weights' dtype.
    """

    name = "reference"
    counts_rows = True  # Whether the backend reads the experts' row counts on the host anyway.

    def __init__(self) -> None:
        BACKENDS[self.name] = self

    def plan(self, choice: Choice) -> RoutingPlan:
        return make_plan(choice)

    def mlp(self, x: Tensor, weights: Weights) -> Tensor:
        """Apply one MLP to every token of `x` [N, D]. The weights may be a stack of one expert."""
        weights = weights.unstacked().to(x.dtype)
        hidden = activation(F.linear(x, weights.up, weights.up_bias), weights.swiglu)
        return F.linear(hidden, weights.down, weights.down_bias)

    def experts(
        self,
        x: Tensor,
        plan: RoutingPlan,
        weights: Weights,
        base: Tensor | None = None,
        sparse: bool = False,
        adapters: Adapters | None = None,
    ) -> Tensor:
        """`base` plus, for each token of `x` [N, D], the gated sum of its experts' outputs.

        `sparse` says that most rows are spare, so that computing a result again is cheaper than keeping it.
        With `adapters`, the weights must be frozen.
        """
        total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, plan.gate.dtype))
        ranges = pairwise(plan.offsets.tolist())
        for expert, (own, (start, stop)) in enumerate(zip(weights.by_expert(), ranges, strict=True)):
            token = plan.token[start:stop]
            if adapters is None:
                output = self.mlp(x[token], own)
            else:
                h = _adapted_linear(x[token], own.up, own.up_bias, adapters.up, expert)
                hidden = activation(h, own.swiglu)
                output = _adapted_linear(hidden, own.down, own.down_bias, adapters.down, expert)
            total = total.index_add(0, token, output * plan.gate[start:stop, None])
        return (total if base is None else base + total).to(x.dtype)

    def permute(self, x: Tensor, plan: RoutingPlan) -> Tensor:
        """Copy tokens [N, D] to their rows [R, D]. The plan must have no spare rows."""
        return x[plan.token]

    def combine(self, rows: Tensor, plan: RoutingPlan, base: Tensor | None = None) -> Tensor:
        """Add rows [R, D] to their tokens in `base` [N, D], ungated. The plan must have no spare rows."""
        base = rows.new_zeros(len(plan.slots), rows.shape[1]) if base is None else base
        return base.index_add(0, plan.token, rows)

    def modulate(self, stream: Tensor, shift: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """Normalise `stream` [B, T, D], and apply each sample's `shift` and `scale` [B, D]."""
        normalised = F.layer_norm(stream, stream.shape[-1:], eps=NORM_EPSILON)
        return shift.unsqueeze(1).addcmul(normalised, scale.unsqueeze(1) + 1).to(dtype)

    def add_gated(self, stream: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
        """`stream` [B, T, D] plus `branch` times each sample's `gate` [B, D]."""
        return stream.addcmul(gate.unsqueeze(1), branch)


def _adapted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, adapter: LowRank | None, expert: int
) -> Tensor:
    z = F.linear(x, weight.to(x.dtype))
    if adapter is not None:
        a, b = adapter.a[expert].to(x.dtype), adapter.b[expert].to(x.dtype)
        z = z + adapter.scale * F.linear(F.linear(x, a), b)
        if adapter.gain is not None:
            z = (z * adapter.gain[expert]).to(x.dtype)
    return z if bias is None else z + bias.to(x.dtype)
