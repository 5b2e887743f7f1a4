"""MoE layers in a traced pass. Meta tensors have no values to route by, so their costs are worked out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moediff.moe.context import RoutingContext
from moediff.moe.layer import LayerOutput, MoELayer, moe_layers


class LayerCosts(NamedTuple):
    """Of one forward pass on the fused backends, which keep only each MLP's pre-activation."""

    flops: int
    saved_bytes: int


@contextmanager
def counting_experts(
    model: nn.Module, dtype: torch.dtype, count: Callable[[LayerCosts], None]
) -> Iterator[None]:
    """Inside, each MoE layer computes nothing, and gives its costs to `count`. `dtype` is the matmuls'."""

    def compute(
        layer: MoELayer, tokens: Tensor, _: Tensor, __: RoutingContext, router_input: Tensor | None
    ) -> LayerOutput:
        count(_costs(layer, tokens, router_input, dtype.itemsize))
        return LayerOutput(tokens.to(dtype, copy=True), {}, None, {})

    layers = moe_layers(model)
    for layer in layers:
        vars(layer)["_compute"] = partial(compute, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["_compute"]


def _costs(layer: MoELayer, tokens: Tensor, router_input: Tensor | None, value_bytes: int) -> LayerCosts:
    config, size, count = layer.config, tokens.shape[-1], tokens.shape[:-1].numel()
    # A capacity schedule needs most memory at its start, and FLOPs are counted after its end.
    mlps = [(layer.experts.shape, config.capacity(0), config.experts_per_token)]
    if layer.shared is not None:
        mlps.append((layer.shared.shape, 1, 1))
    products = sum(rows * size * (shape.up_width + shape.width) for shape, _, rows in mlps)
    kept = size + sum(rows * shape.up_width for shape, rows, _ in mlps)

    in_fp32 = layer.router.saved_values()
    if router_input is not None:
        in_fp32 += router_input.shape[-1]
    elif value_bytes != torch.float32.itemsize:  # The router keeps its own copy of the tokens.
        in_fp32 += size
    flops = 2 * (count * products + layer.router.multiply_adds(count) / 3)
    return LayerCosts(round(flops), round(count * (value_bytes * kept + torch.float32.itemsize * in_fp32)))
