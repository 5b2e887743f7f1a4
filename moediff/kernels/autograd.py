"""What each fused operation saves, and which operator gives its gradients.

These functions save the weights as they are given, and cast them again in backward. A saved cast would
keep a whole copy in memory after ZeRO-3 has released the gathered weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moediff.kernels import operators

Gradients = tuple[Tensor | None, ...]


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `once_differentiable` only while a graph is being built, since it costs a kernel launch."""
    guarded = once_differentiable(backward)
    return lambda *arguments: (guarded if torch.is_grad_enabled() else backward)(*arguments)


def _aligned_with(weights: list[Tensor | None], gradients: list[Tensor]) -> list[Tensor | None]:
    """For frozen weights, `gradients` is empty."""
    present = iter(gradients)
    return [None if weight is None or not gradients else next(present) for weight in weights]


class Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, *weights: Tensor | None) -> Tensor:
        y, h = operators.mlp_forward(backend, x, list(weights))
        ctx.backend = backend
        ctx.save_for_backward(x, h, *weights)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, h, *weights = ctx.saved_tensors
        is_frozen = not any(ctx.needs_input_grad[2:])
        dx, *gradients = operators.mlp_backward(ctx.backend, dy.contiguous(), x, h, weights, is_frozen)
        return None, dx, *_aligned_with(weights, gradients)


class Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, keeps_h: bool, x: Tensor, base: Tensor | None, *tensors: Any
    ) -> Tensor:
        """`tensors` are the four tensors of the routing plan, followed by the weights."""
        y, h = operators.experts_forward(backend, x, list(tensors[:4]), list(tensors[4:]), base)
        ctx.backend, ctx.has_base = backend, base is not None
        ctx.save_for_backward(x, h if keeps_h else None, *tensors)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, h, *tensors = ctx.saved_tensors
        plan, weights, is_frozen = tensors[:4], tensors[4:], not any(ctx.needs_input_grad[8:])
        dx, d_gate, *gradients = operators.experts_backward(
            ctx.backend, dy.contiguous(), x, h, plan, weights, is_frozen
        )
        d_base = dy if ctx.has_base else None
        return None, None, dx, d_base, None, d_gate, None, None, *_aligned_with(weights, gradients)


class AdaptedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        scales: list[float],
        backend: str,
        keeps_z: bool,
        x: Tensor,
        base: Tensor | None,
        *tensors: Any,
    ) -> Tensor:
        """`tensors` are those of `Experts`, followed by the adapters'."""
        y, *z = operators.adapted_forward(backend, x, list(tensors[:4]), list(tensors[4:]), scales, base)
        ctx.scales, ctx.backend, ctx.has_base = scales, backend, base is not None
        ctx.save_for_backward(x, *(z if keeps_z else [None, None]), *tensors)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        assert not any(ctx.needs_input_grad[9:13]), "the weights under an adapter must be frozen"
        x, z_up, z_down, *tensors = ctx.saved_tensors
        dx, d_gate, *gradients = operators.adapted_backward(
            ctx.backend, dy.contiguous(), x, z_up, z_down, tensors[:4], tensors[4:], ctx.scales
        )
        d_base, d_plan = dy if ctx.has_base else None, (None, d_gate, None, None)
        return None, None, None, dx, d_base, *d_plan, *[None] * 4, *_aligned_with(tensors[8:], gradients)


class Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, token: Tensor, slots: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(slots)
        return operators.permute(backend, x, token, slots)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_rows: Tensor) -> Gradients:
        (slots,) = ctx.saved_tensors
        return None, operators.combine(ctx.backend, d_rows.contiguous(), slots, None), None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, rows: Tensor, base: Tensor | None, token: Tensor, slots: Tensor
    ) -> Tensor:
        ctx.backend, ctx.has_base = backend, base is not None
        ctx.save_for_backward(token, slots)
        return operators.combine(backend, rows, slots, base)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        d_rows = operators.permute(ctx.backend, dy.contiguous(), *ctx.saved_tensors)
        return None, d_rows, dy if ctx.has_base else None, None, None


class Modulate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        dtype: torch.dtype,
        stream: Tensor,
        shift: Tensor,
        scale: Tensor,
        gain: Tensor | None,
    ) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(stream, scale, gain)
        return operators.modulate_forward(backend, stream, shift, scale, gain, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        d_stream, d_shift, d_scale, *d_gain = operators.modulate_backward(
            ctx.backend, dy.contiguous(), *ctx.saved_tensors
        )
        return None, None, d_stream, d_shift, d_scale, d_gain[0] if d_gain else None


class AddGated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, stream: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(gate, branch)
        return operators.add_gated_forward(backend, stream, gate, branch)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        return None, dy, *operators.add_gated_backward(ctx.backend, dy.contiguous(), *ctx.saved_tensors)


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        qkv: Tensor,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        angles: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.backend = backend
        ctx.save_for_backward(None if query_gain is None else qkv, query_gain, key_gain, angles)
        # Tokens come before heads in memory, so that attention's output needs no copy before its projection.
        return operators.rotate_forward(backend, qkv, query_gain, key_gain, angles).transpose(2, 3).unbind()

    @staticmethod
    @first_order
    def backward(ctx: Any, d_query: Tensor, d_key: Tensor, d_value: Tensor) -> Gradients:
        d_qkv, *d_gains = operators.rotate_backward(ctx.backend, d_query, d_key, d_value, *ctx.saved_tensors)
        return None, d_qkv, *(d_gains[0].unbind() if d_gains else (None, None)), None
