"""The kernels that a fused backend provides. They know nothing of autograd.

Only the input and the pre-activation h are saved. With a = activation(h) and u = dy·W_down:

    dh = gate · u · activation'(h)      dW_down = dyᵀ · (gate · a)      dW_up = dhᵀ · x
    dgate = <u, a> + <dy, b_down>       db_down = Σ gate · dy           db_up = Σ dh

Frozen weights get no gradients, which halves the matmuls of the backward pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.kernels import autograd, operators
from moediff.kernels.backend import Backend
from moediff.kernels.plan import Choice, RoutingPlan, make_plan
from moediff.kernels.routing import TorchRouting
from moediff.kernels.weights import Adapters, Weights


class FusedBackend(Backend, ABC):
    """Fuses the MLPs and the experts."""

    counts_rows = False

    def __init__(self, routing: TorchRouting) -> None:
        super().__init__()
        self.routing = routing

    def plan(self, choice: Choice) -> RoutingPlan:
        return make_plan(choice, partial(operators.sort_slots, self.name))

    def mlp(self, x: Tensor, weights: Weights) -> Tensor:
        return autograd.Mlp.apply(self.name, x.contiguous(), *weights)

    def experts(
        self,
        x: Tensor,
        plan: RoutingPlan,
        weights: Weights,
        base: Tensor | None = None,
        sparse: bool = False,
        adapters: Adapters | None = None,
    ) -> Tensor:
        inputs = self.name, not sparse, x.contiguous(), base, *plan, *weights
        if adapters is None:
            return autograd.Experts.apply(*inputs)
        factors, scales = adapters.flat()
        return autograd.AdaptedExperts.apply(scales, *inputs, *factors)

    def permute(self, x: Tensor, plan: RoutingPlan) -> Tensor:
        return autograd.Permute.apply(self.name, x.contiguous(), plan.token, plan.slots)

    def combine(self, rows: Tensor, plan: RoutingPlan, base: Tensor | None = None) -> Tensor:
        return autograd.Combine.apply(self.name, rows.contiguous(), base, plan.token, plan.slots)

    def permute_forward(self, x: Tensor, token: Tensor, slots: Tensor) -> Tensor:
        return self.routing.gather_rows(x, token)

    def combine_forward(self, rows: Tensor, slots: Tensor, base: Tensor | None) -> Tensor:
        return self.routing.sum_slots(rows, slots, None, base)

    def mlp_forward(self, x: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        h = x.mm(weights.up.t())
        return F.linear(self.activate(h, weights.up_bias, weights.swiglu), weights.down, weights.down_bias), h

    def mlp_backward(
        self, dy: Tensor, x: Tensor, h: Tensor, weights: Weights, is_frozen: bool
    ) -> tuple[Tensor, Weights | None]:
        dh, hidden = self.activate_backward(h, dy.mm(weights.down))
        if is_frozen:
            return dh.mm(weights.up), None
        d_up_bias = None if weights.up_bias is None else dh.sum(0)
        d_down_bias = None if weights.down_bias is None else dy.sum(0)
        return dh.mm(weights.up), Weights(dh.t().mm(x), d_up_bias, dy.t().mm(hidden), d_down_bias)

    @abstractmethod
    def activate(self, h: Tensor, bias: Tensor | None, swiglu: bool) -> Tensor:
        """Add `bias` to `h` [R, H] in place, and return the activation [R, W]."""

    @abstractmethod
    def activate_backward(self, h: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return dh and a, for a gate of 1. May overwrite `u` [R, W]."""

    @abstractmethod
    def experts_forward(
        self, x: Tensor, plan: RoutingPlan, weights: Weights, base: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output and h, whose rows may be in any order that the backend chooses."""

    @abstractmethod
    def experts_backward(
        self, dy: Tensor, x: Tensor, h: Tensor | None, plan: RoutingPlan, stored: Weights, is_frozen: bool
    ) -> tuple[Tensor, Tensor, Weights | None]:
        """Return the gradients of `x`, the gates and the weights. Without `h`, compute it again.

        The weights arrive in their stored dtype, so that a kernel can write their gradients in it.
        """

    @abstractmethod
    def apply_experts(self, rows: Tensor, matrices: Tensor, plan: RoutingPlan) -> Tensor:
        """[R, A] × [E, A, B] → [R, B], each row by its own expert's matrix. Spare rows are arbitrary."""

    @abstractmethod
    def sum_outer_products(self, left: Tensor, right: Tensor, plan: RoutingPlan) -> Tensor:
        """[R, A] and [R, B] → [E, A, B], summed over each expert's rows."""


class FusedBlockBackend(FusedBackend):
    """Also fuses the block's norms, gates and RoPE, and saves no normalised copy of their inputs."""

    def modulate(
        self, stream: Tensor, shift: Tensor, scale: Tensor, dtype: torch.dtype, gain: Tensor | None = None
    ) -> Tensor:
        return autograd.Modulate.apply(
            self.name, dtype, stream.contiguous(), shift.contiguous(), scale.contiguous(), gain
        )

    def add_gated(self, stream: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
        return autograd.AddGated.apply(self.name, stream.contiguous(), gate.contiguous(), branch.contiguous())

    def rotate(
        self, qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, angles: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        angles = None if angles is None else angles.contiguous()
        return autograd.Rotate.apply(self.name, qkv.contiguous(), query_gain, key_gain, angles)

    @abstractmethod
    def modulate_forward(
        self, stream: Tensor, shift: Tensor, scale: Tensor, gain: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...

    @abstractmethod
    def modulate_backward(
        self, dy: Tensor, stream: Tensor, scale: Tensor, gain: Tensor | None
    ) -> list[Tensor]:
        """Return the gradients of the stream, the shift, the scale and, if there is one, the gain in fp32."""

    @abstractmethod
    def add_gated_forward(self, stream: Tensor, gate: Tensor, branch: Tensor) -> Tensor: ...

    @abstractmethod
    def add_gated_backward(self, dy: Tensor, gate: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the gate and the branch."""

    @abstractmethod
    def rotate_forward(
        self, qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, angles: Tensor | None
    ) -> Tensor:
        """Return query, key and value as one tensor [3, B, T, heads, d]."""

    @abstractmethod
    def rotate_backward(
        self,
        grads: Sequence[Tensor],
        qkv: Tensor | None,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        angles: Tensor | None,
    ) -> list[Tensor]:
        """From three gradients [B, T, heads, d] to that of `qkv` and, if there are gains, theirs [2, d].

        `qkv` is given only with the gains.
        """
