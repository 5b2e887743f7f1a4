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

    def modulate(
        self, stream: Tensor, shift: Tensor, scale: Tensor, dtype: torch.dtype, gain: Tensor | None = None
    ) -> Tensor:
        """Normalise `stream` [B, T, D], and apply each sample's `shift` and `scale` [B, D].

        The norm is a layer norm without parameters or, with a `gain` [D] of any dtype, RMSNorm.
        """
        if gain is None:
            normalised = F.layer_norm(stream, stream.shape[-1:], eps=NORM_EPSILON)
        else:
            normalised = _rms_norm(stream, gain)
        return shift.unsqueeze(1).addcmul(normalised, scale.unsqueeze(1) + 1).to(dtype)

    def add_gated(self, stream: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
        """`stream` [B, T, D] plus `branch` times each sample's `gate` [B, D]."""
        return stream.addcmul(gate.unsqueeze(1), branch)

    def rotate(
        self, qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, angles: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Split `qkv` [B, T, 3, heads, d] into query, key and value, with QK-norm and RoPE on the first two.

        Each result is [B, heads, T, d], as attention takes it, in the dtype of `qkv`.
        With the gains [d], which come both or not at all, queries and keys first get RMSNorm.
        With `angles`, their features 2i and 2i + 1 then turn by angle i. `angles` is fp32
        [1 or B, T, d/2, 2], holds the cosines and sines, and gets no gradient.
        """
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        if query_gain is not None and key_gain is not None:
            query, key = _rms_norm(query, query_gain), _rms_norm(key, key_gain)
        if angles is not None:
            cos, sin = angles.unsqueeze(1).unbind(-1)
            query, key = _turn_pairs(query, cos, sin), _turn_pairs(key, cos, sin)
        return query.to(qkv.dtype), key.to(qkv.dtype), value


def _rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    """RMSNorm (Zhang and Sennrich) over the last axis, in fp32 or wider."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.rms_norm(x, gain.shape, gain.to(x.dtype), NORM_EPSILON)


def _turn_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary position embedding (Su et al.), in fp32 or wider."""
    even, odd = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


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
