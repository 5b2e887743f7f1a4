"""Memory and traffic on one rank, for one layout."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from moediff.config.layout import Layout
from moediff.config.optimizer import OptimizerConfig
from moediff.config.section import flatten
from moediff.engine.deepspeed_config import complete_settings, read_deepspeed_file
from moediff.models.blocks import Attention
from moediff.models.config import DiTConfig
from moediff.models.cost import expert_rows
from moediff.models.dit import DiT
from moediff.moe.config import ScheduledCapacityConfig
from moediff.moe.layer import moe_layers
from moediff.recipes.pretrain.config import PretrainConfig
from moediff.tools.plan.activations import FP32, Activations

STAGE_0_BUCKET = 500_000_000  # The gradients that DeepSpeed copies into one tensor to reduce them.


@dataclass(frozen=True)
class Estimate:
    """Bytes on the fullest rank."""

    state: int  # Weights, fp32 masters, optimizer state and EMA on the GPU.
    offloaded: int  # The part of those that lies in host memory instead.
    gradients: int  # With ZeRO's buckets and gathered weights.
    activations: int
    all_to_all: int  # Sent to other ranks in a step.

    @property
    def total(self) -> int:
        return self.state + self.gradients + self.activations


class _Sizes(NamedTuple):
    """The number of elements in each trained tensor, as one rank has it before ZeRO."""

    replicated: list[int]
    split: list[int]

    @classmethod
    def of(cls, module: nn.Module, expert_parallel: int) -> "_Sizes":
        sizes = cls([], [])
        for name, parameter in module.named_parameters():
            if expert_parallel > 1 and ".experts." in name:
                sizes.split.append(parameter.numel() // expert_parallel)
            elif parameter.requires_grad:
                sizes.replicated.append(parameter.numel())
        return sizes

    @property
    def whole(self) -> int:
        return sum(self.replicated) + sum(self.split)


def estimate(config: PretrainConfig, model: DiT, layout: Layout) -> Estimate:
    """For GPUs, where `train.precision=auto` is bf16. `model` lies on the meta device."""
    stage, expert_parallel = config.parallel.zero_stage, config.parallel.expert_parallel
    file, precision = read_deepspeed_file(config), gpu_precision(config)
    block = max(_Sizes.of(block, expert_parallel).whole for block in model.blocks)
    zero = flatten(complete_settings(file, config, layout, precision, block)["zero_optimization"])
    weight_bytes, value_bytes = 2 if file.bf16_weights else FP32, FP32 if precision == "fp32" else 2
    offloads_optimizer = zero.get("offload_optimizer.device") == "cpu"
    offloads_weights = zero.get("offload_param.device") == "cpu"

    sizes = _Sizes.of(model, expert_parallel)
    shard = _shard(sizes.replicated, layout.ranks, stage)
    shard += _shard(sizes.split, layout.ranks // expert_parallel, stage)
    slots = _optimizer_slots(config.optimizer)
    weights = weight_bytes * (shard if stage == 3 else sizes.whole)
    # At stage 3, DeepSpeed steps fp32 weights where they lie, unless it offloads.
    shares_masters = stage == 3 and weight_bytes == FP32 and not (offloads_optimizer or offloads_weights)
    masters = 0 if stage == 0 or shares_masters else shard
    average = FP32 * shard * config.ema.enabled
    optimizer = FP32 * (masters + slots * (sizes.whole if stage == 0 else shard)) + average
    offloaded = offloads_weights * weights + (
        optimizer if offloads_optimizer else config.ema.on_cpu * average
    )

    gradients = weight_bytes * sizes.whole if stage < 2 else weight_bytes * block
    if stage == 0:
        gradients += FP32 * min(STAGE_0_BUCKET, sizes.whole)
    else:
        bucket = min(int(zero["reduce_bucket_size"]), sizes.whole) * (2 if zero.get("overlap_comm") else 1)
        gradients += weight_bytes * bucket + (0 if offloads_optimizer else FP32 * shard)
    if stage == 3:
        gradients += value_bytes * min(int(zero["stage3_max_live_parameters"]), sizes.whole)

    activations = Activations(
        _at_highest_capacity(config.model),
        layout.micro_batch,
        value_bytes,
        casts_weights=value_bytes < weight_bytes and stage < 3,  # Stage 3 gathers them in 16 bits.
        splits_experts=expert_parallel > 1,
        sequence=layout.sequence,
    )
    return Estimate(
        state=weights + optimizer - offloaded,
        offloaded=offloaded,
        gradients=gradients,
        activations=activations.saved_bytes(config.train.activation_checkpointing),
        all_to_all=_all_to_all_bytes(config, model, layout, value_bytes),
    )


def gpu_precision(config: PretrainConfig) -> str:
    return "bf16" if config.train.precision == "auto" else config.train.precision


def _optimizer_slots(config: OptimizerConfig) -> int:
    """Values for each weight. CAME's statistics are too few to count, and a user's class counts as Adam."""
    return {"sgd": int(config.momentum > 0), "lion": 1, "came": 1}.get(config.name, 2)


def _at_highest_capacity(model: DiTConfig) -> DiTConfig:
    """A capacity schedule begins with every token at every expert, and that has to fit too."""
    if not isinstance(moe := model.moe, ScheduledCapacityConfig):
        return model
    return model.model_copy(update={"moe": moe.model_copy(update={"experts_per_token": moe.capacity(0)})})


def _shard(sizes: list[int], ranks: int, stage: int) -> int:
    """The most elements that one of `ranks` ranks owns."""
    if stage == 3:
        return sum(math.ceil(size / ranks) for size in sizes)
    if stage > 0:
        return math.ceil(sum(sizes) / ranks)
    loads = [0] * min(ranks, len(sizes))  # Whole tensors, each to the rank that has least so far.
    for size in sizes:
        loads[loads.index(min(loads))] += size
    return max(loads, default=0)


def _all_to_all_bytes(config: PretrainConfig, model: DiT, layout: Layout, value_bytes: int) -> int:
    """A row goes to its expert and back, and its gate one way. So do their gradients.

    In a sequence group, queries, keys and values go to their heads' ranks, and attention's output back.
    """
    layers = len(moe_layers(model))
    samples = layout.micro_batch * layout.accumulation / layout.sequence
    rows = layers * samples * expert_rows(_at_highest_capacity(config.model)).routed
    passes = 3 if config.train.activation_checkpointing else 2
    leaving = 1 - 1 / config.parallel.expert_parallel  # With evenly loaded experts.
    for_experts = rows * leaving * (2 * value_bytes * config.model.hidden_size + FP32)
    width = sum(module.proj.in_features for module in model.modules() if isinstance(module, Attention))
    for_heads = samples * config.model.tokens_per_sample * (1 - 1 / layout.sequence) * 4 * value_bytes * width
    return round(passes * (for_experts + for_heads))
