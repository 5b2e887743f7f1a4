"""The least work that a layer or a model could do: its matmuls alone, dense and preallocated."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moediff.kernels.weights import MlpShape
from moediff.models.dit_blocks import Attention
from moediff.moe.experts import FeedForward
from moediff.moe.layer import MoELayer


class Product(NamedTuple):
    rows: int
    fan_in: int
    fan_out: int


class Floor:
    """The three matmuls of each linear layer, forward and backward. Routed experts count as one MLP.

    Routers, attention scores and layers that see one row for each sample are left out.
    """

    def __init__(self, module: nn.Module, tokens: int, null_tokens: int, like: Tensor) -> None:
        counts = Counter(_products(module, tokens, null_tokens))
        self.flops = sum(
            6 * rows * fan_in * fan_out * count for (rows, fan_in, fan_out), count in counts.items()
        )
        self._operands = []
        for (rows, fan_in, fan_out), count in counts.items():
            x, weight, dy = (
                like.new_empty(shape).normal_()
                for shape in [(rows, fan_in), (fan_out, fan_in), (rows, fan_out)]
            )
            self._operands += [(a, b, a @ b) for a, b in ((x, weight.T), (dy, weight), (dy.T, x))] * count

    def run(self) -> None:
        for left, right, out in self._operands:
            torch.mm(left, right, out=out)


def _products(root: nn.Module, tokens: int, null_tokens: int) -> Iterator[Product]:
    for module in root.modules():
        if isinstance(module, Attention):
            yield from (
                Product(tokens, layer.in_features, layer.out_features) for layer in (module.qkv, module.proj)
            )
        elif isinstance(module, FeedForward):
            yield from _mlp_products(module.shape, tokens)
        elif isinstance(module, MoELayer):
            unconditional = 0 if module.unconditional is None else null_tokens
            routed = int((tokens - unconditional) * module.config.experts_per_token)
            yield from _mlp_products(module.experts.shape, routed + unconditional)


def _mlp_products(shape: MlpShape, rows: int) -> list[Product]:
    return [Product(rows, shape.hidden_size, shape.up_width), Product(rows, shape.width, shape.hidden_size)]
