"""The models of a run, on the meta device, with what the planner needs to know about their cost."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from moediff.config.layout import Layout
from moediff.families.base.costs import Costs
from moediff.families.base.family import Family
from moediff.models.matmul_weights import frozen_matmul_weights
from moediff.models.modules import innermost_blocks, is_fixed_table
from moediff.moe.layer import moe_layers
from moediff.recipes.lcm.config import DistillationConfig

ADAPTER_OPERATIONS = 15  # What the host dispatches for each of an adapter's tensors, forward and backward.


class Sizes(NamedTuple):
    """The number of elements in each tensor, as one rank has it before ZeRO."""

    replicated: list[int]
    split: list[int]

    @property
    def whole(self) -> int:
        return sum(self.replicated) + sum(self.split)


class _Weight(NamedTuple):
    size: int
    is_expert: bool
    is_trained: bool
    block: int | None
    follows_base_dtype: bool


@dataclass(frozen=True)
class Workload:
    network: Family
    model: nn.Module  # The one in training, with any adapters.
    costs: Costs
    companions: Sequence[nn.Module] = ()  # A teacher, encoders.
    average: nn.Module | None = None  # A frozen copy that follows the EMA.

    @cached_property
    def weights(self) -> list[_Weight]:
        return _weights(self.model)

    @cached_property
    def companion_weights(self) -> list[_Weight]:
        averaged = _weights(self.average) if self.average else []
        others = [weight for module in self.companions for weight in _weights(module)]
        return [*others, *(weight._replace(follows_base_dtype=False) for weight in averaged)]

    @cached_property
    def has_adapters(self) -> bool:
        return any(re.search(r"[._]lora_", name) for name, _ in self.model.named_parameters())

    @cached_property
    def moe_blocks(self) -> int:
        return len({each.block for each in self.weights if each.is_expert})

    def trained(self, expert_parallel: int) -> Sizes:
        return _sizes([each for each in self.weights if each.is_trained], expert_parallel)

    def frozen(self, expert_parallel: int) -> Sizes:
        """In the model and in its companions."""
        own = [each for each in self.weights if not each.is_trained]
        return _sizes([*own, *self.companion_weights], expert_parallel)

    def in_base_dtype(self, expert_parallel: int, with_companions: bool = True) -> Sizes:
        """The frozen weights that `base.dtype` applies to."""
        weights = [*self.weights, *(self.companion_weights if with_companions else [])]
        return _sizes([each for each in weights if each.follows_base_dtype], expert_parallel)

    def called(self, expert_parallel: int) -> Sizes:
        """All the weights that a call of the model reads."""
        return _sizes(self.weights, expert_parallel)

    def largest_block(self, expert_parallel: int) -> int:
        blocks: Counter[int | None] = Counter()
        for size, is_expert, _, block, _ in self.weights:
            blocks[block] += (block is not None) * size // (expert_parallel if is_expert else 1)
        return max(blocks.values())

    def gathered_parameters(self, expert_parallel: int) -> int:
        """How many parameters ZeRO-3 handles. Without adapters, a block's weights are joined into few."""
        if self.has_adapters:
            return len(self.weights)
        blocks = {each.block for each in self.weights}
        loose = sum(each.block is None for each in self.weights)
        return loose + len(blocks) + self.moe_blocks * (2 if expert_parallel > 1 else 1)

    def flops(self, config: Any) -> tuple[float, float]:
        """FLOPs for one sample: of a forward pass, and of all passes in a step except recomputation."""
        forward = self.costs.forward_flops()
        backward = 1 if self.has_adapters else 2  # A frozen weight needs no gradient.
        return forward, forward * (1 + backward + gradient_free_passes(config))

    def operations(self, expert_parallel: int) -> int:
        """How many operations the host dispatches in one forward and backward pass."""
        adapters = self.has_adapters * ADAPTER_OPERATIONS * sum(each.is_trained for each in self.weights)
        return adapters + self.costs.operations(splits_experts=expert_parallel > 1)

    def activations(self, config: Any, layout: Layout, value_bytes: int, casts_weights: bool) -> int:
        """The bytes that one micro-batch keeps for backward. Adapters count as if all were trained."""
        recompute, splits = config.train.activation_checkpointing, config.parallel.expert_parallel > 1
        return self.costs.activation_bytes(layout, value_bytes, casts_weights, splits, recompute)


def gradient_free_passes(config: Any) -> int:
    """Distillation runs its target, and its teacher with and without the condition."""
    return 2 + (config.lcm.guidance != 1) if isinstance(config, DistillationConfig) else 0


def caption_tokens(config: Any, network: Family, stored: int | None = None) -> int:
    given = getattr(getattr(config, "text_encoder", None), "max_length", None)
    return given or stored or network.default_caption_tokens


def _weights(model: nn.Module) -> list[_Weight]:
    homes = {
        each: index for index, block in enumerate(innermost_blocks(model)) for each in block.parameters()
    }
    experts = {weight for layer in moe_layers(model) for weight in layer.experts.parameters()}
    rounded = frozen_matmul_weights(model)
    return [
        _Weight(each.numel(), each in experts, each.requires_grad, homes.get(each), each in rounded)
        for name, each in model.named_parameters()
        if not is_fixed_table(model, name)  # Such a table becomes a buffer.
    ]


def _sizes(weights: Sequence[_Weight], expert_parallel: int) -> Sizes:
    is_split = expert_parallel > 1
    return Sizes(
        [each.size for each in weights if not (is_split and each.is_expert)],
        [each.size // expert_parallel for each in weights if is_split and each.is_expert],
    )
