"""What a model costs, from its config alone. No weights are allocated."""

from typing import NamedTuple

import torch

from moediff.kernels.weights import MlpShape
from moediff.models.dit_blocks import Block
from moediff.models.dit_config import DiTConfig
from moediff.models.embeddings import TIMESTEP_FREQUENCIES
from moediff.moe.layer import MoELayer
from moediff.moe.routers.building import router_class
from moediff.moe.routers.linear import tokens_per_expert


class ExpertRows(NamedTuple):
    """The rows that one sample gives an MoE layer's experts, on average over label dropout."""

    routed: float
    unconditional: float


def expert_rows(config: DiTConfig, tokens: int | None = None) -> ExpertRows:
    """The rows in training, after any capacity schedule has ended."""
    moe, tokens = config.moe, tokens or config.tokens_per_sample
    if moe is None:
        return ExpertRows(0, 0)
    rows = tokens * moe.experts_per_token
    if router_class(moe).has_even_load:
        rows = moe.num_experts * tokens_per_expert(tokens, moe.num_experts, moe.experts_per_token)
    null = config.class_dropout_prob if moe.has_unconditional_expert else 0
    return ExpertRows((1 - null) * rows, null * tokens)


def block_kinds(config: DiTConfig) -> list[tuple[Block, int]]:
    """An even and an odd block on the meta device, each with the number of such blocks in the model."""
    with torch.device("meta"):
        return [(Block(config, 0), (config.depth + 1) // 2), (Block(config, 1), config.depth // 2)]


def training_flops_per_sample(config: DiTConfig) -> int:
    """The FLOPs of the matrix products in the forward and the backward pass, without recomputation.

    A multiply-add is two FLOPs. Backward takes two products for each one of forward, or one where
    the input needs no gradient. A user's attention counts like the standard one.
    """
    size, tokens = config.hidden_size, config.tokens_per_sample
    patch = config.in_channels * config.patch_size**2
    on_inputs = tokens * patch * size + 2 * TIMESTEP_FREQUENCIES * size
    timestep_and_head = 3 * size**2 + tokens * size * patch * (2 if config.learn_sigma else 1)
    blocks = sum(count * _block_multiply_adds(block, config, tokens) for block, count in block_kinds(config))
    return round(2 * (2 * on_inputs + 3 * timestep_and_head + blocks))


def flops_saved(config: DiTConfig, blocks: range, tokens: int) -> int:
    """How much `training_flops_per_sample` falls if these `blocks` get only this many `tokens`."""
    saved = [
        _block_multiply_adds(block, config, config.tokens_per_sample)
        - _block_multiply_adds(block, config, tokens)
        for block, _ in block_kinds(config)
    ]
    return round(2 * sum(saved[index % 2] for index in blocks))


def _block_multiply_adds(block: Block, config: DiTConfig, tokens: int) -> float:
    size, width = config.hidden_size, config.num_heads * config.head_width
    forward: float = 6 * size**2 + 4 * tokens * size * width + 2 * tokens**2 * width
    layer = block.mlp
    if not isinstance(layer, MoELayer):
        return 3 * (forward + tokens * _mlp_weights(layer.shape))
    forward += sum(expert_rows(config, tokens)) * _mlp_weights(layer.experts.shape)
    if layer.shared is not None:
        forward += tokens * _mlp_weights(layer.shared.shape)
    return 3 * forward + layer.router.multiply_adds(tokens)


def _mlp_weights(shape: MlpShape) -> int:
    return shape.hidden_size * (shape.up_width + shape.width)
