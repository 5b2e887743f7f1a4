"""The models of a run, as far as their cost goes. They lie on the meta device."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from moediff.config.layout import Layout
from moediff.families.base.family import Network, innermost_blocks
from moediff.families.dit.activations import FP32, Activations
from moediff.families.dit.cost import training_flops_per_sample
from moediff.models.dit_config import DiTConfig
from moediff.moe.config import ScheduledCapacityConfig
from moediff.recipes.lcm.config import DistillationConfig
from moediff.tools.plan.tracing import Trace, trace_pass

# Operations that the host dispatches for a block, forward and backward, as `moediff bench host` counts them.
DENSE_BLOCK_OPERATIONS, MOE_BLOCK_OPERATIONS, EXCHANGE_OPERATIONS = 205, 520, 45
ADAPTER_OPERATIONS = 15  # For each of an adapter's tensors.
T5_TOKENS, CLIP_TOKENS = 120, 77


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


@dataclass(frozen=True)
class Workload:
    network: Network
    model: nn.Module  # The one in training, with any adapters.
    companions: Sequence[nn.Module] = ()  # A teacher, a copy that follows the EMA, encoders.
    kernel: str = "auto"
    caption_tokens: int = 0
    _traces: dict[bool, Trace] = field(default_factory=dict)

    @cached_property
    def weights(self) -> list[_Weight]:
        return _weights(self.model)

    @cached_property
    def companion_weights(self) -> list[_Weight]:
        return [weight for module in self.companions for weight in _weights(module)]

    @cached_property
    def has_adapters(self) -> bool:
        return any("lora" in name for name, _ in self.model.named_parameters())

    @cached_property
    def moe_blocks(self) -> int:
        return len({each.block for each in self.weights if each.is_expert})

    @cached_property
    def dit(self) -> DiTConfig | None:
        """A capacity schedule counts at its start, where every token goes to every expert."""
        if (dit := self.network.dit) is None:
            return None
        if isinstance(moe := dit.moe, ScheduledCapacityConfig):
            moe = moe.model_copy(update={"experts_per_token": moe.capacity(0)})
        return dit.model_copy(update={"moe": moe, "kernel": self.kernel})

    def trained(self, expert_parallel: int) -> Sizes:
        return _sizes([each for each in self.weights if each.is_trained], expert_parallel)

    def frozen(self, expert_parallel: int) -> Sizes:
        """In the model and in its companions."""
        own = [each for each in self.weights if not each.is_trained]
        return _sizes([*own, *self.companion_weights], expert_parallel)

    def called(self, expert_parallel: int) -> Sizes:
        """All that a call of the model reads."""
        return _sizes(self.weights, expert_parallel)

    def largest_block(self, expert_parallel: int) -> int:
        blocks: Counter[int | None] = Counter()
        for size, is_expert, _, block in self.weights:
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
        """For one sample: of a forward pass, and of all passes in a step but a recomputation."""
        dit = self.network.dit
        forward = training_flops_per_sample(dit) / 3 if dit else self.trace(True).forward_flops
        backward = 1 if self.has_adapters else 2  # A frozen weight needs no gradient.
        return forward, forward * (1 + backward + gradient_free_passes(config))

    def operations(self, expert_parallel: int) -> int:
        """That the host dispatches in one forward and backward pass."""
        adapters = self.has_adapters * ADAPTER_OPERATIONS * sum(each.is_trained for each in self.weights)
        if self.dit is None:
            return adapters + self.trace(True).operations
        moe_block = MOE_BLOCK_OPERATIONS + EXCHANGE_OPERATIONS * (expert_parallel > 1)
        dense_blocks = self.dit.depth - self.moe_blocks
        return adapters + self.moe_blocks * moe_block + dense_blocks * DENSE_BLOCK_OPERATIONS

    def activations(self, config: Any, layout: Layout, value_bytes: int, casts_weights: bool) -> int:
        """The bytes that one micro-batch keeps for backward. Adapters count as if all were trained."""
        recompute, splits = config.train.activation_checkpointing, config.parallel.expert_parallel > 1
        if self.dit:
            return Activations(
                self.dit, layout.micro_batch, value_bytes, casts_weights, splits, sequence=layout.sequence
            ).saved_bytes(recompute)
        trace = self.trace(value_bytes < FP32)
        kept = layout.micro_batch * (trace.recomputing_bytes if recompute else trace.saved_bytes)
        cast = self.largest_block(1) if recompute else self.called(1).whole
        return kept // layout.sequence + casts_weights * value_bytes * cast

    def trace(self, is_16_bit: bool) -> Trace:
        if is_16_bit not in self._traces:
            self._traces[is_16_bit] = trace_pass(self.network, self.caption_tokens, is_16_bit)
        return self._traces[is_16_bit]


def gradient_free_passes(config: Any) -> int:
    """Distillation runs its target, and its teacher with and without the condition."""
    return 2 + (config.lcm.guidance != 1) if isinstance(config, DistillationConfig) else 0


def caption_tokens(config: Any, network: Network, stored: int | None = None) -> int:
    given = getattr(getattr(config, "text_encoder", None), "max_length", None)
    return given or stored or (T5_TOKENS if network.class_name == "PixArtTransformer2DModel" else CLIP_TOKENS)


def _weights(model: nn.Module) -> list[_Weight]:
    homes = {
        each: index for index, block in enumerate(innermost_blocks(model)) for each in block.parameters()
    }
    return [
        _Weight(parameter.numel(), ".experts." in name, parameter.requires_grad, homes.get(parameter))
        for name, parameter in model.named_parameters()
        if not name.endswith("position_table")  # It becomes a buffer.
    ]


def _sizes(weights: Sequence[_Weight], expert_parallel: int) -> Sizes:
    is_split = expert_parallel > 1
    return Sizes(
        [each.size for each in weights if not (is_split and each.is_expert)],
        [each.size // expert_parallel for each in weights if is_split and each.is_expert],
    )
