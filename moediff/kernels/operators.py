"""The fused backends' kernels as custom operators, which `torch.compile` treats as opaque.

An operator takes only tensors and plain values, so it gets its backend by name. Weights come as they
are stored, and their gradients go back in the same dtype, leaving out those of absent biases.
Frozen weights get none.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from moediff.kernels.backend import BACKENDS
from moediff.kernels.low_rank import AdaptedExperts
from moediff.kernels.plan import RoutingPlan
from moediff.kernels.weights import Adapters, Weights

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Parameters = Sequence[Tensor | None]


def operator(
    empty_outputs: Callable[..., Any],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    def register(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def eager(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            tensor: Any = arguments[1]
            if not tensor.is_cuda or tensor.get_device() == torch.cuda.current_device():
                return function(*arguments, **keywords)
            with torch.cuda.device_of(tensor):  # Triton launches on the current GPU, not the tensor's.
                return function(*arguments, **keywords)

        opaque = torch.library.custom_op(f"moediff::{function.__name__}", eager, mutates_args=())
        opaque.register_fake(empty_outputs)

        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            # Eager calls skip the dispatcher, which costs more than launching a kernel.
            return (opaque if torch.compiler.is_compiling() else eager)(*arguments, **keywords)

        return call

    return register


def _like(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


def _as_stored(gradients: Parameters | None, weights: Parameters) -> list[Tensor]:
    if gradients is None:
        return []
    return [
        (gradient if gradient.dtype == weight.dtype else gradient.to(weight.dtype)).contiguous()
        for gradient, weight in zip(gradients, weights, strict=True)
        if gradient is not None and weight is not None
    ]


def _empty_sorted_slots(_: str, expert: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    shapes = (expert.numel(),), (num_experts + 1,), expert.shape
    return tuple(expert.new_empty(shape, dtype=torch.int32) for shape in shapes)


@operator(_empty_sorted_slots)
def sort_slots(backend: str, expert: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    return BACKENDS[backend].routing.sort_slots(expert, num_experts)


@operator(lambda _, x, token, slots: x.new_empty(token.shape[0], x.shape[1]))
def permute(backend: str, x: Tensor, token: Tensor, slots: Tensor) -> Tensor:
    return BACKENDS[backend].permute_forward(x, token, slots)


@operator(lambda _, rows, slots, base: rows.new_empty(slots.shape[0], rows.shape[1]))
def combine(backend: str, rows: Tensor, slots: Tensor, base: Tensor | None) -> Tensor:
    return BACKENDS[backend].combine_forward(rows, slots, base)


@operator(lambda _, x, weights: (*_like(x), x.new_empty(x.shape[0], weights[0].shape[-2])))
def mlp_forward(backend: str, x: Tensor, weights: Parameters) -> tuple[Tensor, Tensor]:
    return BACKENDS[backend].mlp_forward(x, Weights._make(weights).unstacked().to(x.dtype))


@operator(lambda _, dy, x, h, weights, is_frozen: _like(x, *([] if is_frozen else weights)))
def mlp_backward(
    backend: str, dy: Tensor, x: Tensor, h: Tensor, weights: Parameters, is_frozen: bool
) -> list[Tensor]:
    stored = Weights._make(weights)
    dx, gradients = BACKENDS[backend].mlp_backward(dy, x, h, stored.unstacked().to(x.dtype), is_frozen)
    if gradients is not None and stored.up.dim() == 3:
        gradients = Weights._make(None if each is None else each.unsqueeze(0) for each in gradients)
    return [dx, *_as_stored(gradients, weights)]


@operator(lambda _, x, plan, weights, base: (*_like(x), x.new_empty(plan[0].shape[0], weights[0].shape[1])))
def experts_forward(
    backend: str, x: Tensor, plan: Sequence[Tensor], weights: Parameters, base: Tensor | None
) -> tuple[Tensor, Tensor]:
    return BACKENDS[backend].experts_forward(x, RoutingPlan(*plan), Weights._make(weights).to(x.dtype), base)


@operator(lambda _, dy, x, h, plan, weights, is_frozen: _like(x, plan[1], *([] if is_frozen else weights)))
def experts_backward(
    backend: str,
    dy: Tensor,
    x: Tensor,
    h: Tensor | None,
    plan: Sequence[Tensor],
    weights: Parameters,
    is_frozen: bool,
) -> list[Tensor]:
    dx, d_gate, gradients = BACKENDS[backend].experts_backward(
        dy, x, h, RoutingPlan(*plan), Weights._make(weights), is_frozen
    )
    return [dx, d_gate, *_as_stored(gradients, weights)]


def _adapted(
    backend: str, x: Tensor, plan: Sequence[Tensor], tensors: Parameters, scales: Sequence[float]
) -> AdaptedExperts:
    """`tensors` are the four weights, followed by those of `Adapters.flat`."""
    weights, adapters = Weights._make(tensors[:4]).to(x.dtype), Adapters.of_flat(tensors[4:], scales)
    return AdaptedExperts(BACKENDS[backend], RoutingPlan(*plan), weights, adapters)


def _empty_adapted_outputs(_: str, x: Tensor, plan: Any, tensors: Any, *_others: Any) -> tuple[Tensor, ...]:
    rows, has_gain = plan[0].shape[0], tensors[-1] is not None
    return *_like(x), x.new_empty(rows, tensors[0].shape[1]), x.new_empty(rows * has_gain, x.shape[1])


@operator(_empty_adapted_outputs)
def adapted_forward(
    backend: str,
    x: Tensor,
    plan: Sequence[Tensor],
    tensors: Parameters,
    scales: Sequence[float],
    base: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return _adapted(backend, x, plan, tensors, scales).forward(x, base)


@operator(lambda _, dy, x, z_up, z_down, plan, tensors, scales: _like(x, plan[1], *tensors[4:]))
def adapted_backward(
    backend: str,
    dy: Tensor,
    x: Tensor,
    z_up: Tensor | None,
    z_down: Tensor | None,
    plan: Sequence[Tensor],
    tensors: Parameters,
    scales: Sequence[float],
) -> list[Tensor]:
    dx, d_gate, *gradients = _adapted(backend, x, plan, tensors, scales).backward(dy, x, z_up, z_down)
    return [dx, d_gate, *_as_stored(gradients, [each for each in tensors[4:] if each is not None])]


@operator(lambda _, stream, shift, scale, gain, dtype: stream.new_empty(stream.shape, dtype=dtype))
def modulate_forward(
    backend: str, stream: Tensor, shift: Tensor, scale: Tensor, gain: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return BACKENDS[backend].modulate_forward(stream, shift, scale, gain, dtype)


@operator(lambda _, dy, stream, scale, gain: _like(stream, scale, scale, gain))
def modulate_backward(
    backend: str, dy: Tensor, stream: Tensor, scale: Tensor, gain: Tensor | None
) -> list[Tensor]:
    gradients = BACKENDS[backend].modulate_backward(dy, stream, scale, gain)
    return gradients if gain is None else [*gradients[:3], *_as_stored(gradients[3:], [gain])]


@operator(lambda _, stream, gate, branch: stream.new_empty(stream.shape))
def add_gated_forward(backend: str, stream: Tensor, gate: Tensor, branch: Tensor) -> Tensor:
    return BACKENDS[backend].add_gated_forward(stream, gate, branch)


@operator(lambda _, dy, gate, branch: tuple(_like(gate, branch)))
def add_gated_backward(backend: str, dy: Tensor, gate: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
    return BACKENDS[backend].add_gated_backward(dy, gate, branch)


@operator(lambda _, qkv, *_others: qkv.new_empty(3, *qkv.shape[:2], *qkv.shape[3:]))
def rotate_forward(
    backend: str, qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, angles: Tensor | None
) -> Tensor:
    return BACKENDS[backend].rotate_forward(qkv, query_gain, key_gain, angles)


def _empty_rotate_gradients(_: str, d_query: Tensor, *others: Any) -> list[Tensor]:
    (samples, heads, length, width), gain = d_query.shape, others[3]
    d_qkv = d_query.new_empty(samples, length, 3, heads, width)
    return [d_qkv] if gain is None else [d_qkv, gain.new_empty(2, width)]


@operator(_empty_rotate_gradients)
def rotate_backward(
    backend: str,
    d_query: Tensor,
    d_key: Tensor,
    d_value: Tensor,
    qkv: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    angles: Tensor | None,
) -> list[Tensor]:
    # Fused attention gives gradients in the layout of its inputs, so these are rarely copies.
    grads = [grad.transpose(1, 2).contiguous() for grad in (d_query, d_key, d_value)]
    d_qkv, *d_gains = BACKENDS[backend].rotate_backward(grads, qkv, query_gain, key_gain, angles)
    return [d_qkv, *_as_stored(d_gains or None, [query_gain])]
