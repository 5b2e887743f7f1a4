"""What `moediff plan` asks about a DiT, worked out from its config rather than traced."""

from moediff.config.layout import Layout, check_sequence_parallel
from moediff.families.base.costs import (
    DENSE_BLOCK_OPERATIONS,
    EXCHANGE_OPERATIONS,
    FP32,
    MOE_BLOCK_OPERATIONS,
    Costs,
)
from moediff.families.dit.activations import Activations
from moediff.families.dit.cost import block_kinds, expert_rows, training_flops_per_sample
from moediff.kernels.names import KernelName
from moediff.models.dit import meta_model
from moediff.models.dit_config import DiTConfig
from moediff.moe.counting import active_parameters
from moediff.moe.layer import moe_layers


class DiTCosts(Costs):
    def __init__(self, config: DiTConfig, kernel: KernelName) -> None:
        self.config, moe = config, config.moe
        # A capacity schedule needs most memory at its start, where every token goes to every expert.
        if moe:
            moe = moe.model_copy(update={"experts_per_token": moe.capacity(0)})
        self.at_start = config.model_copy(update={"moe": moe, "kernel": kernel})
        self.moe_blocks = sum(count for block, count in block_kinds(config) if moe_layers(block))

    def forward_flops(self) -> float:
        return training_flops_per_sample(self.config) / 3

    def active_parameters(self) -> int:
        return active_parameters(meta_model(self.config))

    def operations(self, splits_experts: bool) -> int:
        moe_block = MOE_BLOCK_OPERATIONS + EXCHANGE_OPERATIONS * splits_experts
        return self.moe_blocks * moe_block + (self.config.depth - self.moe_blocks) * DENSE_BLOCK_OPERATIONS

    def activation_bytes(
        self, layout: Layout, value_bytes: int, casts_weights: bool, splits_experts: bool, recomputes: bool
    ) -> int:
        return Activations(
            self.at_start,
            layout.micro_batch,
            value_bytes,
            casts_weights,
            splits_experts,
            sequence=layout.sequence,
        ).saved_bytes(recomputes)

    def routed_bytes(self, value_bytes: int) -> float:
        rows = self.moe_blocks * expert_rows(self.at_start).routed
        return rows * (2 * value_bytes * self.config.hidden_size + FP32)

    def attention_bytes(self, value_bytes: int) -> float:
        config = self.config
        width = config.num_heads * config.head_width
        return config.depth * config.tokens_per_sample * 4 * value_bytes * width

    def check_sequence_parallel(self, size: int) -> None:
        check_sequence_parallel(size, tokens=self.config.tokens_per_sample, heads=self.config.num_heads)
