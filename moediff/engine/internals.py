"""Every use of DeepSpeed's and torch's undocumented names. Read it again whenever a version pin moves.

DeepSpeed refuses its own MoE layer at stage 3. But ZeRO-3 can partition each parameter over a process
group of its own, and marking our stacked experts for that is all that expert parallelism needs.
"""

import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

# Naming the device spares every rank a warning at import.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.sequence.layer import DistributedAttention as DistributedAttention
from deepspeed.utils import groups

from moediff.engine.shards import Placement, Shard

# It calls SGD untested, and the loop reports a skipped step itself.
NEEDLESS_WARNINGS = re.compile("untested optimizer|OVERFLOW! ")


def adopt_process_group() -> None:
    deepspeed.utils.logger.setLevel(logging.WARNING)
    deepspeed.utils.logger.addFilter(lambda record: not NEEDLESS_WARNINGS.search(record.getMessage()))
    # DeepSpeed calls collectives by names that torch has deprecated, which would warn at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings(
        "ignore", r"`torch\._prims_common\.check` is deprecated", FutureWarning
    )  # Inductor
    # On CPUs it would first spend half a minute compiling an all-reduce for inference.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(verbose=False)


def set_timeout(seconds: float) -> None:
    """For every process group. Those that DeepSpeed makes would otherwise wait half an hour."""
    for group in dist.distributed_c10d._world.pg_map:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def check_settings(settings: dict[str, Any]) -> None:
    """Raise what `deepspeed.initialize` would raise about `settings`."""
    DeepSpeedConfig(settings)


class ExpertGroups(NamedTuple):
    name: str
    exchange: dist.ProcessGroup  # Consecutive ranks that hold different experts.
    replicas: dist.ProcessGroup  # The ranks that hold the same experts as this one.


def create_expert_groups(size: int) -> ExpertGroups:
    name = f"ep_size_{size}"
    groups._create_expert_and_data_parallel(size)
    return ExpertGroups(
        name, groups._get_expert_parallel_group(name), groups._get_expert_data_parallel_group(name)
    )


def mark_split_expert(parameter: Any, expert_groups: ExpertGroups) -> None:
    """Have `parameter` partitioned and reduced among its replicas only.

    DeepSpeed still divides its gradient by the whole world's size, so nothing needs rescaling.
    """
    parameter.allreduce = False
    parameter.group_name = parameter.ds_zero_partition_group_name = expert_groups.name
    parameter.ds_zero_placement_family = "autoep_expert"
    parameter.ds_zero_partition_process_group = expert_groups.replicas


def check_partitioned_among_replicas(placements: Sequence[Placement], expert_groups: ExpertGroups) -> None:
    """Partitioned over any other group, experts would train with no error and be wrong."""
    expected = dist.get_process_group_ranks(expert_groups.replicas)
    for placement in placements:
        parameter: Any = placement.parameter
        actual = dist.get_process_group_ranks(parameter.ds_process_group)
        if placement.is_split and actual != expected:
            raise RuntimeError(f"DeepSpeed partitioned {placement.name} over ranks {actual}, not {expected}.")


class ExpertMarker(MoE):
    """Below stage 3, DeepSpeed treats experts apart only in a model that contains one of its `MoE`s."""

    def __init__(self, num_experts: int) -> None:
        nn.Module.__init__(self)
        self.num_experts = num_experts

    def set_deepspeed_parallelism(self, *_: Any) -> None:
        """The groups exist already."""


def with_experts_apart(parameter_groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    split = split_params_into_different_moe_groups_for_optimizer(parameter_groups)
    return [group for group in split if group["params"]]


class Partitioner:
    """Partitions parameters for stage 3 one at a time, so that the whole model never exists."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.first: Any = None

    def __call__(self, parameter: nn.Parameter) -> None:
        if self.first is None:
            holder = nn.ParameterList([parameter])
            deepspeed.zero.Init(module=holder, dtype=parameter.dtype, config_dict_or_path=self.settings)
            self.first = parameter
        else:
            self.first.convert_to_zero_parameters(param_list=[parameter])


def initialize(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    settings: dict[str, Any],
    blocks: Sequence[nn.Module],
) -> Any:
    """The DeepSpeed engine. At stage 3 it gathers each block in one go, rather than layer by layer."""
    if settings["zero_optimization"]["stage"] == 3 and blocks:
        deepspeed.utils.set_z3_leaf_modules(model, list({type(block) for block in blocks}))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    # Under fp16 autocast DeepSpeed adds a GradScaler, and from stage 1 on clips before that unscales.
    engine.torch_autocast_z0_gradscaler = None
    if optimizer is not None and engine.zero_optimization():
        engine.optimizer.torch_autocast_gradscaler = None
    return engine


def local_weights(parameter: nn.Parameter) -> torch.Tensor:
    """What a rank keeps of a parameter between steps."""
    return getattr(parameter, "ds_tensor", parameter)


def local_range(placement: Placement) -> tuple[int, torch.Tensor]:
    """Those weights, flat and without padding, and where in the whole tensor they start."""
    parameter: Any = placement.parameter
    if not hasattr(parameter, "ds_tensor"):
        return placement.offset, parameter.detach().view(-1)
    start = parameter.ds_tensor.ds_numel * dist.get_rank(parameter.ds_process_group)
    return placement.offset + start, parameter.ds_tensor.detach()[: max(parameter.ds_numel - start, 0)]


def forget_gathered_weights(engine: Any) -> None:
    """At stage 3, gathered copies would outlive a write to the shards."""
    engine.optimizer.empty_partition_cache()


def require_input_gradient(_block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Stage 3 frees a block's weights when its input's gradient arrives.

    None would behind frozen layers, or in the first block.
    """
    first = inputs[0] if inputs else None
    if (
        torch.is_grad_enabled()
        and torch.is_tensor(first)
        and first.is_floating_point()
        and not first.requires_grad
    ):
        return first.detach().requires_grad_(), *inputs[1:]
    return None


def gradient_order(loss: torch.Tensor, model: nn.Module) -> list[str]:
    """The parameters that a backward pass would reach, in the order in which their gradients get whole.

    Autograd runs the latest node first, so a gradient is whole after its parameter's earliest use.
    """
    earliest: dict[torch.Tensor, int] = {}
    waiting: list[Any] = [loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        for source, _ in node.next_functions:
            if (leaf := getattr(source, "variable", None)) is not None:
                earliest[leaf] = min(earliest.get(leaf, node._sequence_nr()), node._sequence_nr())
            elif source is not None and source not in seen:
                seen.add(source)
                waiting.append(source)
    uses = [(-earliest[weight], name) for name, weight in model.named_parameters() if weight in earliest]
    return [name for _, name in sorted(uses)]


def stage3_shards(engine: Any, placements: Sequence[Placement]) -> Iterator[Shard]:
    zero = engine.optimizer
    for placement in placements:
        parameter: Any = placement.parameter
        piece = parameter.ds_tensor.ds_numel
        start = piece * dist.get_rank(parameter.ds_process_group)
        length = min(piece, parameter.ds_numel - start)  # The rest of the piece is padding.
        if length > 0:
            buffer, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            yield Shard.of(placement, start, length, zero.fp32_partitioned_groups_flat[buffer], offset)


def stage3_publish(engine: Any) -> None:
    zero = engine.optimizer
    forget_gathered_weights(engine)
    for weights, master in zip(
        zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True
    ):
        weights.data.copy_(master.data)


def stage12_shards(engine: Any, placements: Sequence[Placement]) -> Iterator[Shard]:
    for placement in placements:
        parameter: Any = placement.parameter
        if (mapping := parameter._hp_mapping) is not None:
            master = engine.optimizer.single_partition_of_fp32_groups[mapping.param_group_index]
            own = mapping.lp_fragment_address
            yield Shard.of(placement, own.start, own.numel, master, mapping.hp_fragment_address.start)


def stage12_publish(engine: Any) -> None:
    engine.optimizer.update_lp_params()


def set_loss_scale(engine: Any, scale: float) -> None:
    """Stages 1 to 3 then scale the loss, and unscale the gradients and their norm."""
    engine.optimizer.override_loss_scale(scale)
