"""The bytes that one rank sends to others in a step."""

from typing import NamedTuple

from moediff.tools.plan.estimate import Setup
from moediff.tools.plan.workload import Workload, gradient_free_passes


class Traffic(NamedTuple):
    replicated: int  # ZeRO's traffic for weights that all ranks share.
    experts: int  # ZeRO's traffic among the replicas of split experts.
    tokens: int  # The all-to-all for split experts.
    heads: int  # The all-to-all for attention in a sequence group.

    @property
    def zero(self) -> int:
        return self.replicated + self.experts

    @property
    def all_to_all(self) -> int:
        return self.tokens + self.heads


def traffic(workload: Workload, setup: Setup) -> Traffic:
    """A gather or a reduce-scatter sends all of its buffer but the rank's own part. An all-reduce is both."""
    config, layout, value_bytes = setup.config, setup.layout, setup.value_bytes
    stage, split = config.parallel.zero_stage, config.parallel.expert_parallel
    gathers = 0
    if stage == 3:
        gathers = (1 if setup.keeps_gathered else 2) + _gradient_free_calls(workload, setup)
        for_trained = layout.accumulation * value_bytes
    elif stage == 0:
        for_trained = 2 * setup.weight_bytes
    else:
        for_trained = 2 * value_bytes * (layout.accumulation if stage == 2 else 1) + setup.weight_bytes
    if config.recipe == "lcm" and stage < 3:  # The target is put together from the EMA's shards.
        for_trained += 2 * setup.weight_bytes

    trained, called = workload.trained(split), workload.called(split)

    def sent(trained: list[int], called: list[int], ranks: int) -> int:
        whole = for_trained * sum(trained) + layout.accumulation * gathers * value_bytes * sum(called)
        return round(whole * (1 - 1 / ranks))

    return Traffic(
        sent(trained.replicated, called.replicated, layout.ranks),
        sent(trained.split, called.split, layout.ranks // split),
        *_all_to_all_bytes(workload, setup),
    )


def _gradient_free_calls(workload: Workload, setup: Setup) -> int:
    """A teacher without experts takes both halves of its guidance in one call."""
    passes = gradient_free_passes(setup.config)
    return passes if workload.network.moe else min(passes, 2)


def _all_to_all_bytes(workload: Workload, setup: Setup) -> tuple[int, int]:
    """A row goes to its expert and back, and its gate one way. So do their gradients.

    In a sequence group, queries, keys and values go to their heads' ranks, and attention's output back.
    """
    config, layout, value_bytes, costs = setup.config, setup.layout, setup.value_bytes, workload.costs
    samples = layout.micro_batch * layout.accumulation / layout.sequence
    passes = 2 + config.train.activation_checkpointing + gradient_free_passes(config)
    leaving = 1 - 1 / config.parallel.expert_parallel  # With evenly loaded experts.
    for_experts = samples * leaving * costs.routed_bytes(value_bytes)
    for_heads = samples * (1 - 1 / layout.sequence) * costs.attention_bytes(value_bytes)
    return round(passes * for_experts), round(passes * for_heads)
