"""Memory on one rank, and disk, for one layout."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from moediff.config.layout import Layout
from moediff.config.optimizer import OptimizerConfig
from moediff.config.schema import RunConfig
from moediff.config.section import flatten
from moediff.engine.zero.deepspeed_config import zero_settings
from moediff.engine.zero.deepspeed_file import DeepSpeedFile
from moediff.families.base.costs import FP32
from moediff.tools.plan.workload import Sizes, Workload

STAGE_0_BUCKET = 500_000_000  # The gradients that DeepSpeed copies into one tensor to reduce them.
USABLE_SHARE = 0.9  # The rest is for CUDA, NCCL, fragmentation and short-lived tensors.
# `keep_gathered=auto` leaves a larger margin, so that an underestimate does not crash a run.
ROOMY_SHARE = 0.75


class Setup(NamedTuple):
    """One way to run a workload."""

    config: Any
    layout: Layout
    file: DeepSpeedFile
    keeps_gathered: bool = False

    @property
    def precision(self) -> str:
        return "bf16" if self.config.train.precision == "auto" else self.config.train.precision

    @property
    def value_bytes(self) -> int:
        """The bytes of one element in matmuls and in communication."""
        return FP32 if self.precision == "fp32" else 2

    @property
    def weight_bytes(self) -> int:
        return 2 if self.file.bf16_weights else FP32


@dataclass(frozen=True)
class Estimate:
    """Bytes on the fullest rank."""

    state: int  # Weights, fp32 masters, optimizer state and EMA on the GPU.
    offloaded: int  # The part of that state that is in host memory instead.
    gradients: int  # With ZeRO's buckets and gathered weights.
    activations: int

    @property
    def total(self) -> int:
        return self.state + self.gradients + self.activations


def with_gathering_settled(workload: Workload, setup: Setup, capacity: float) -> Setup:
    """Decide `parallel.keep_gathered` for a rank that has `capacity` bytes."""
    parallel, kept = setup.config.parallel, setup._replace(keeps_gathered=True)
    if parallel.zero_stage < 3 or parallel.keep_gathered is False:
        return setup._replace(keeps_gathered=False)
    has_room = parallel.keep_gathered is True or estimate(workload, kept).total <= ROOMY_SHARE * capacity
    return setup._replace(keeps_gathered=has_room)


def estimate(workload: Workload, setup: Setup) -> Estimate:
    config, layout, weight_bytes = setup.config, setup.layout, setup.weight_bytes
    stage, expert_parallel = config.parallel.zero_stage, config.parallel.expert_parallel
    block = workload.largest_block(expert_parallel)
    zero = flatten(zero_settings(setup.file, stage, block, setup.keeps_gathered))
    offloads_optimizer = zero.get("offload_optimizer.device") == "cpu"
    offloads_weights = zero.get("offload_param.device") == "cpu"

    def shard_of(sizes: Sizes) -> int:
        replicas = layout.ranks // expert_parallel
        return _shard(sizes.replicated, layout.ranks, stage) + _shard(sizes.split, replicas, stage)

    sizes, frozen = workload.trained(expert_parallel), workload.frozen(expert_parallel)
    shard, slots = shard_of(sizes), _optimizer_slots(config.optimizer)
    weights = weight_bytes * (shard + shard_of(frozen) if stage == 3 else sizes.whole + frozen.whole)
    spared = (weight_bytes - 2) * config.has_bf16_base  # The bytes that `base.dtype` saves on a weight.
    in_bf16 = workload.in_base_dtype(expert_parallel)
    weights -= spared * (shard_of(in_bf16) if stage == 3 else in_bf16.whole)
    # At stage 3, DeepSpeed updates fp32 weights in place, unless it offloads.
    shares_masters = stage == 3 and weight_bytes == FP32 and not (offloads_optimizer or offloads_weights)
    masters = 0 if stage == 0 or shares_masters else shard
    average = FP32 * shard * config.ema.enabled
    optimizer = FP32 * (masters + slots * (sizes.whole if stage == 0 else shard)) + average
    offloaded = offloads_weights * weights + (
        optimizer if offloads_optimizer else config.ema.on_cpu * average
    )

    gradients = weight_bytes * (sizes.whole if stage < 2 else min(block, sizes.whole))
    if stage == 0:
        gradients += FP32 * min(STAGE_0_BUCKET, sizes.whole)
    else:
        bucket = min(int(zero["reduce_bucket_size"]), sizes.whole) * (2 if zero.get("overlap_comm") else 1)
        gradients += weight_bytes * bucket + (0 if offloads_optimizer else FP32 * shard)
    # Flat weights are gathered in 16 bits, and never cast.
    is_gathered_flat = stage == 3 and not workload.has_adapters
    called = workload.called(expert_parallel).whole
    share_in_bf16 = workload.in_base_dtype(expert_parallel, with_companions=False).whole / called
    if stage == 3:
        live = min(int(zero["stage3_max_live_parameters"]), called)
        gradients += round(
            (setup.value_bytes if is_gathered_flat else weight_bytes - spared * share_in_bf16) * live
        )

    casts_weights = setup.value_bytes < weight_bytes and stage < 3 and not (spared and share_in_bf16)
    return Estimate(
        state=weights + optimizer - offloaded,
        offloaded=offloaded,
        gradients=gradients,
        activations=workload.activations(config, layout, setup.value_bytes, casts_weights),
    )


def checkpoint_bytes(workload: Workload, config: RunConfig) -> int:
    """The trained weights, their optimizer state and their EMA."""
    return FP32 * workload.trained(1).whole * (1 + _optimizer_slots(config.optimizer) + config.ema.enabled)


def _optimizer_slots(config: OptimizerConfig) -> int:
    """State values for each weight.

    CAME's factored statistics are negligible, and a user's class counts as Adam. So does Muon, whose
    second value is the update of a matrix, though checkpoints leave that out.
    """
    return {"sgd": int(config.momentum > 0), "lion": 1, "came": 1}.get(config.name, 2)


def _shard(sizes: list[int], ranks: int, stage: int) -> int:
    """The most elements that one of `ranks` ranks owns."""
    if stage > 0:
        return math.ceil(sum(sizes) / ranks)
    loads = [0] * min(ranks, len(sizes))  # Whole tensors, each to the rank that has least so far.
    for size in sizes:
        loads[loads.index(min(loads))] += size
    return max(loads, default=0)
