"""The layouts that a cluster allows for a run."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from moediff.config.layout import Layout, divisors, plan_layout
from moediff.config.schema import RunConfig
from moediff.engine.optim.optimizer_trial import can_be_sharded, check_can_be_sharded
from moediff.engine.zero.deepspeed_file import read_deepspeed_file
from moediff.errors import UserError, either
from moediff.tools.plan.workload import Workload


class Workable(NamedTuple):
    config: RunConfig  # The user's config, or the nearest one that the cluster can run.
    problems: list[str]  # Why training would refuse the user's config.
    overrides: list[str]  # They turn the user's config into `config`.


def changed(config: RunConfig, section: str, **values: Any) -> RunConfig:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def layout_of(workload: Workload, config: RunConfig, ranks: int) -> Layout:
    size, moe = config.parallel.sequence_parallel, workload.network.moe
    workload.costs.check_sequence_parallel(size)
    return plan_layout(
        config,
        ranks,
        routed_experts=moe.num_experts if moe else 0,
        uses_routing_groups=moe is not None and moe.uses_routing_groups,
    )


def expert_parallel_sizes(workload: Workload, ranks: int) -> list[int]:
    return divisors(math.gcd(ranks, moe.num_experts)) if (moe := workload.network.moe) else [1]


def sequence_parallel_sizes(workload: Workload, ranks: int) -> list[int]:
    sizes = []
    for size in divisors(ranks):
        with suppress(UserError):
            workload.costs.check_sequence_parallel(size)
            sizes.append(size)
    return sizes


def nearest_workable(workload: Workload, config: RunConfig, nodes: int, gpus: int) -> Workable:
    """Fix one key at a time, in the order in which training checks them."""
    read_deepspeed_file(config)  # A mistake in this file is an error on any cluster.
    check_can_be_sharded(config)
    ranks = nodes * gpus
    problems: list[str] = []
    overrides: list[str] = []
    while True:
        try:
            layout_of(workload, config, ranks)
        except UserError as error:
            problems.append(str(error))
        else:
            return Workable(config, problems, overrides)

        train, moe, sizes = config.train, workload.network.moe, expert_parallel_sizes(workload, ranks)
        group = train.routing_group if moe is not None and moe.uses_routing_groups else 1
        sequence, sequence_sizes = config.parallel.sequence_parallel, sequence_parallel_sizes(workload, ranks)
        value: int | str
        if sequence not in sequence_sizes:
            section, key = "parallel", "sequence_parallel"
            value = max(size for size in sequence_sizes if size < sequence)
        elif config.parallel.expert_parallel not in sizes:
            section, key = "parallel", "expert_parallel"
            value = max(size for size in sizes if size < config.parallel.expert_parallel)
        elif train.global_batch_size % (unit := math.lcm(ranks // sequence, group)):
            section, key, value = (
                "train",
                "global_batch_size",
                math.ceil(train.global_batch_size / unit) * unit,
            )
            if train.global_batch_size % group == 0 and (
                counts := [
                    count
                    for count in _node_counts(train.global_batch_size * sequence, gpus)
                    if count * gpus % sequence == 0
                ]
            ):
                problems[-1] += (
                    f"\nA batch of {train.global_batch_size} runs on {either(counts)} such node(s)."
                )
        else:
            section, key, value = "train", "micro_batch_size", "auto"
        config = changed(config, section, **{key: value})
        overrides.append(f"{section}.{key}={value}")


def alternatives(workload: Workload, config: RunConfig, ranks: int) -> Iterator[RunConfig]:
    """Every ZeRO stage with every valid EP size. A DeepSpeed file applies only to its own stage."""
    if not can_be_sharded(config.optimizer):
        yield config
        return
    for stage in range(4):
        file = config.parallel.deepspeed_config if stage == config.parallel.zero_stage else None
        for size in expert_parallel_sizes(workload, ranks):
            yield changed(config, "parallel", zero_stage=stage, expert_parallel=size, deepspeed_config=file)


def _node_counts(batch: int, gpus: int) -> list[int]:
    return [] if batch % gpus else divisors(batch // gpus)
