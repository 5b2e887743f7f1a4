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
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

# Without this variable, importing DeepSpeed prints a warning on every rank.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.torch_autocast import PARAM_COMM_DTYPE_ATTR_NAME, get_comm_dtype
from deepspeed.runtime.zero import stage3
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.sequence.layer import DistributedAttention as DistributedAttention
from deepspeed.utils import groups, nvtx

from moediff.distributed.collectives import all_gather_into, reduce_scatter_into
from moediff.engine.zero.flat_weights import FlatWeights, without_children
from moediff.engine.zero.shards import Placement, Shard

# DeepSpeed warns that SGD is untested, and about skipped steps, which our loop reports itself.
NEEDLESS_WARNINGS = re.compile("untested optimizer|OVERFLOW! ")


def adopt_process_group() -> None:
    deepspeed.utils.logger.setLevel(logging.WARNING)
    deepspeed.utils.logger.addFilter(lambda record: not NEEDLESS_WARNINGS.search(record.getMessage()))
    # DeepSpeed calls collectives by names that torch has deprecated, which would warn at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings(
        "ignore", r"`torch\._prims_common\.check` is deprecated", FutureWarning
    )  # Inductor
    # On CPUs, DeepSpeed would first spend half a minute compiling an all-reduce for inference.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    nvtx.enable_nvtx = False  # NVTX would annotate thousands of DeepSpeed's calls in every step.
    stage3.reduce_scatter_coalesced = reduce_scatter
    _forget_destroyed_groups()
    deepspeed.init_distributed(verbose=False)


def _forget_destroyed_groups() -> None:
    """DeepSpeed keeps its process groups in globals, which outlive the run that made them."""
    alive = dist.distributed_c10d._world.pg_map
    if groups._WORLD_GROUP not in alive:
        groups._WORLD_GROUP = None
    if not all(group in alive for group in groups._EXPERT_PARALLEL_GROUP.values()):
        for name, table in vars(groups).items():
            if name.startswith("_EXPERT_") and isinstance(table, dict):
                table.clear()


def set_timeout(seconds: float) -> None:
    """Set the time-out of every process group. Subgroups do not inherit that of the default group."""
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
    """Check each expert's ZeRO group. With any other group, experts would silently train wrongly."""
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
        """Do nothing, because the expert groups exist already."""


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
    flats: Sequence[FlatWeights],
) -> Any:
    """The DeepSpeed engine. At stage 3 it gathers each block in one go, rather than layer by layer."""
    is_stage3, flattened = settings["zero_optimization"]["stage"] == 3, {flat.block for flat in flats}
    if is_stage3 and (leaves := {type(block) for block in blocks if block not in flattened}):
        deepspeed.utils.set_z3_leaf_modules(model, list(leaves))
    for flat in flats:
        if flat.dtype != flat.parameter.dtype:
            setattr(flat.parameter, PARAM_COMM_DTYPE_ATTR_NAME, flat.dtype)
    with without_children(list(flattened)):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    if is_stage3:
        _take_over_gathers(engine, flats)
        for block in flattened:
            _hook_backward_once(block, _offload(engine))
    for flat in flats:  # These hooks must follow DeepSpeed's, which fetch the weights.
        flat.block.register_forward_pre_hook(flat.set_views)
    # Under fp16 autocast DeepSpeed adds a GradScaler, and from stage 1 on clips before that unscales.
    engine.torch_autocast_z0_gradscaler = None
    if optimizer is not None and engine.zero_optimization():
        engine.optimizer.torch_autocast_gradscaler = None
    return engine


def _offload(engine: Any) -> Any:
    """The object that fetches and releases weights at stage 3.

    An engine without an optimizer stores it as `engine.optimizer`.
    """
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer)


def _hook_backward_once(block: nn.Module, offload: Any) -> None:
    """Replace DeepSpeed's backward hooks with one fetch and one release.

    Its own wrap each input and output in an autograd function, and fetch again for every output.
    """
    for handle in offload.backward_hooks:
        if handle.id in block._forward_pre_hooks or handle.id in block._forward_hooks:
            handle.remove()

    def release_after_backward(_block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        first, *others = require_input_gradient(block, inputs) or inputs or [None]
        if not (torch.is_grad_enabled() and torch.is_tensor(first) and first.requires_grad):
            return None
        # Autograd runs the latest node first, so this node runs after all of the block's nodes.
        first = first.view_as(first)
        first.register_hook(lambda _: offload.post_sub_module_backward_function(block))
        return first, *others

    def fetch_before_backward(_block: nn.Module, _inputs: Any, outputs: Any) -> None:
        # Backward reaches the main output first, because the others, such as router losses, are older.
        main = outputs[0] if isinstance(outputs, tuple) else outputs
        if main.requires_grad:
            main.register_hook(lambda _: offload.pre_sub_module_backward_function(block))

    block.register_forward_pre_hook(release_after_backward)
    block.register_forward_hook(fetch_before_backward)


def _take_over_gathers(engine: Any, flats: Sequence[FlatWeights]) -> None:
    """Replace DeepSpeed's gather with ours.

    Its own slices every parameter once for each rank, and widens the result to fp32.
    """
    by_parameter = {flat.parameter: flat for flat in flats}
    for parameter in engine.module.parameters():
        parameter.all_gather_coalesced = partial(_Gather, by_parameter, engine.device)
        if parameter in by_parameter:
            parameter.partition = partial(_release, by_parameter[parameter], parameter.partition)

    # The gather stream would otherwise read shards that the optimizer or the EMA swap is still writing.
    coordinator = _offload(engine).get_param_coordinator()

    def wait_for_writes(*_: Any) -> None:
        written = torch.cuda.current_stream().record_event() if engine.device.type == "cuda" else None
        coordinator.wait_for_external_allgather_dependencies([written])

    engine.module.register_forward_pre_hook(wait_for_writes, prepend=True)


class _Gather:
    """Starts to gather `parameters`: each flat one by itself, the others together by group and dtype."""

    def __init__(
        self, flats: dict[nn.Parameter, FlatWeights], device: torch.device, parameters: list[Any], **_: Any
    ) -> None:
        self.parameters = sorted(parameters, key=lambda each: each.ds_id)
        self.transfers: list[dist.Work] = []
        self.joined: list[tuple[list[Any], Tensor]] = []
        together: dict[tuple[dist.ProcessGroup, torch.dtype], list[Any]] = {}
        for parameter in self.parameters:
            parameter.ds_status = ZeroParamStatus.INFLIGHT
            shard, group, flat = parameter.ds_tensor, parameter.ds_process_group, flats.get(parameter)
            if group.size() == 1 and (flat is None or (flat.dtype, device) == (shard.dtype, shard.device)):
                parameter.data = shard.to(device, non_blocking=True).view(parameter.ds_shape)
            elif flat is None:
                together.setdefault((group, get_comm_dtype(parameter)), []).append(parameter)
            else:
                self._start(flat.allocate(len(shard) * group.size()), shard, group)
                # Autograd takes the gradient's shape from the parameter, and never reads its values.
                parameter.data = parameter.new_empty_strided(parameter.ds_shape, [0])
        for (group, dtype), members in together.items():
            shards = torch.cat([each.ds_tensor.to(device, non_blocking=True) for each in members])
            whole = shards.new_empty(group.size(), len(shards), dtype=dtype)
            self._start(whole.view(-1), shards, group)
            self.joined.append((members, whole))

    def _start(self, whole: Tensor, shard: Tensor, group: dist.ProcessGroup) -> None:
        if group.size() == 1:
            whole.copy_(shard, non_blocking=True)
        else:
            own = shard.to(whole.device, whole.dtype, non_blocking=True)
            self.transfers.append(all_gather_into(whole, own, group=group, async_op=True))

    def wait(self, **_: Any) -> None:
        """DeepSpeed calls this once for each parameter."""
        for transfer in self.transfers:
            transfer.wait()
        for members, whole in self.joined:
            if whole.is_cuda:
                whole.record_stream(torch.cuda.current_stream())
            pieces = whole.split_with_sizes([len(each.ds_tensor) for each in members], dim=1)
            for parameter, piece in zip(members, pieces, strict=True):
                values = piece.to(parameter.dtype, memory_format=torch.contiguous_format, copy=True)
                parameter.data = values.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
        for parameter in self.parameters:
            parameter.ds_status = ZeroParamStatus.AVAILABLE
        self.parameters, self.transfers, self.joined = [], [], []


def _release(flat: FlatWeights, partition: Any, *arguments: Any, **options: Any) -> None:
    parameter: Any = flat.parameter
    if flat.is_buffered:
        flat.free()
        parameter.data, parameter.ds_status = parameter.new_empty(0), ZeroParamStatus.NOT_AVAILABLE
    else:  # It is its own shard, or DeepSpeed has gathered it as a persistent parameter.
        partition(*arguments, **options)


@torch.no_grad()
def reduce_scatter(gradients: list[Tensor], group: dist.ProcessGroup) -> Sequence[Tensor]:
    """This rank's piece of each gradient's mean. DeepSpeed's version slices each once for every rank."""
    ranks = group.size()
    tables = [
        (F.pad(each.flatten(), (0, short)) if (short := -each.numel() % ranks) else each).view(ranks, -1)
        for each in gradients
    ]
    joined = (tables[0] if len(tables) == 1 else torch.cat(tables, dim=1)).div_(ranks)
    own = joined[group.rank()]
    if ranks > 1:  # DeepSpeed's wrapper around the collective costs more than the call itself.
        reduce_scatter_into(own, joined.view(-1), group=group)
    return own.split_with_sizes([table.shape[1] for table in tables])


def local_weights(parameter: nn.Parameter) -> torch.Tensor:
    """What a rank keeps of a parameter between steps."""
    return getattr(parameter, "ds_tensor", parameter)


def local_range(placement: Placement) -> tuple[int, torch.Tensor]:
    """This rank's weights of one tensor, flat and without padding, and where in the whole they start."""
    parameter: Any = placement.parameter
    weights = local_weights(parameter)
    start = weights.numel() * parameter.ds_process_group.rank() if weights is not parameter else 0
    shard = Shard.of(placement, start, weights.numel(), weights, 0)
    return shard.start, shard.weights


def forget_gathered_weights(engine: Any) -> None:
    """Drop stage 3's gathered copies, which would be stale after a write to the shards."""
    engine.optimizer.empty_partition_cache()


def require_input_gradient(_block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Make a block's input require a gradient, because stage 3 frees the weights when that arrives.

    Behind frozen layers and in the first block, the input has no gradient, so they would never be freed.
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
    """The parameters that a backward pass would reach, in the order in which their gradients complete.

    Autograd runs the latest node first, so a gradient is complete after its parameter's earliest use.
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
        buffer, offset, piece = zero.grad_position[zero.get_param_id(parameter)]
        start = piece * dist.get_rank(parameter.ds_process_group)
        yield Shard.of(placement, start, piece, zero.fp32_partitioned_groups_flat[buffer], offset)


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
    """Set the scale by which stages 1 to 3 multiply the loss, and divide the gradients and their norm."""
    engine.optimizer.override_loss_scale(scale)
