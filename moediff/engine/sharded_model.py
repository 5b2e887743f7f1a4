"""Models under DeepSpeed, with their experts split over ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader
from moediff.config.schema import RunConfig
from moediff.distributed.cluster import Cluster
from moediff.distributed.device import total_memory
from moediff.engine.job import TrainingJob
from moediff.engine.models import routing_scope
from moediff.engine.optim.muon import Muon
from moediff.engine.optim.optimizer import GroupSettings, build_optimizer, group_settings, matches_any
from moediff.engine.optim.optimizer_state import GroupCounters
from moediff.engine.plan import DTYPES, RunPlan
from moediff.engine.zero import internals
from moediff.engine.zero.deepspeed_config import complete_settings
from moediff.engine.zero.placement import Placer
from moediff.engine.zero.sequence import HOOK, sequence_group
from moediff.engine.zero.shards import Shard
from moediff.engine.zero.stepping import Partitioned, Replicated, Stage
from moediff.engine.zero.user_models import watch_outputs
from moediff.errors import UserError
from moediff.kernels.selection import KernelModule
from moediff.models.fp32_attention import use_fp32_self_attention
from moediff.models.hidden_matrices import MatrixShape, hidden_matrices
from moediff.models.matmul_weights import frozen_matmul_weights
from moediff.models.modules import innermost_blocks, stored_buffers
from moediff.moe.layer import moe_layers
from moediff.moe.scope import bare_layers


class PlacedModel:
    """Places and shards `model`, whose parameters are on the meta device. They start as zeros."""

    engine: Any

    def __init__(
        self,
        model: Any,
        config: RunConfig,
        plan: RunPlan,
        cluster: Cluster,
        parameter_settings: Mapping[str, GroupSettings],
        flattens: bool,
        is_base: bool = True,
    ) -> None:
        """With `is_base`, the frozen weights follow `base.dtype`."""
        _check_size(model, cluster)
        self.module: nn.Module = model
        routing_scope(model)
        self.parameter_settings, self.keeps_gathered = parameter_settings, plan.keeps_gathered
        self.zero_stage, expert_parallel = config.parallel.zero_stage, config.parallel.expert_parallel
        whole_shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

        self.expert_groups = internals.create_expert_groups(expert_parallel) if expert_parallel > 1 else None
        if self.expert_groups is not None:
            for layer in moe_layers(model):
                layer.split_experts(self.expert_groups.exchange)

        # A frozen model without the hook computes the same on all ranks of a sequence group.
        if plan.layout.sequence > 1 and hasattr(model, HOOK):
            getattr(model, HOOK)(sequence_group(plan.layout.sequence))

        self.has_fp32_attention = config.train.fp32_attention and use_fp32_self_attention(model)

        self.blocks = innermost_blocks(model)
        flattens = flattens and bool(self.blocks)
        self.settings = _checked_settings(config, plan, _largest_part(model, self.blocks), flattens)
        placer = Placer(
            model,
            whole_shapes,
            self.expert_groups,
            cluster.device,
            torch.bfloat16 if plan.deepspeed_file.bf16_weights else torch.float32,
            internals.Partitioner(self.settings) if self.zero_stage == 3 else None,
            frozen_matmul_weights(model) if is_base and config.has_bf16_base else (),
        )
        placer.place_buffers()
        if flattens:
            placer.flatten(self.blocks, parameter_settings, DTYPES[plan.precision])
        placer.place_parameters()
        self.placements, self.flats = placer.placements, placer.flats
        self.frozen = [placed for placed in self.placements if not placed.parameter.requires_grad]
        if self.zero_stage == 3 and self.expert_groups is not None:
            internals.check_partitioned_among_replicas(self.placements, self.expert_groups)

    def _add_bare_layers_to_blocks(self) -> None:
        """Fused kernels read the weights of an MoE layer's children, so ZeRO-3 must gather it as a whole."""
        blocks = {*self.blocks, *(flat.block for flat in self.flats)}
        covered = {layer for block in blocks for layer in moe_layers(block)}
        self.blocks += [layer for layer in bare_layers(self.module).values() if layer not in covered]

    def load_frozen(self, read: RangeReader) -> None:
        """Load the frozen parameters. This must come before the first call of the model."""
        for placement in self.frozen:
            start, values = internals.local_range(placement)
            if len(values):
                values.copy_(read(placement.name, start, start + len(values)))

    def load_buffers(self, read: RangeReader) -> None:
        for name, buffer in stored_buffers(self.module).items():
            if buffer.numel():
                buffer.copy_(read(name, 0, buffer.numel()).view(buffer.shape))


class ShardedModel(PlacedModel):
    """The model in training."""

    def __init__(self, job: TrainingJob, plan: RunPlan, cluster: Cluster) -> None:
        model: Any = job.build_model()
        config = job.config
        _apply_options(model, config)
        # These come first, because placing the parameters drops their shapes and attributes.
        matrices = _muon_matrices(model, job) if config.optimizer.name == "muon" else {}
        parameter_settings = group_settings(model, config.optimizer, matrices)
        # Stage 0 does not flatten, because it serves optimizers that need each weight's shape.
        flattens = job.flattens_blocks and config.parallel.zero_stage > 0
        super().__init__(model, config, plan, cluster, parameter_settings, flattens)
        if config.train.fp32_attention and not self.has_fp32_attention:
            raise UserError(
                "train.fp32_attention is for models made of diffusers' transformer blocks. Remove it."
            )
        if not job.network.is_built_in:
            # A block can be gathered whole only if its input is its first argument. Users' blocks may be
            # called in any way, so they are gathered layer by layer.
            self.blocks = [block for block in self.blocks if isinstance(block, KernelModule)]
            if self.zero_stage == 3:
                watch_outputs(model)
        self._add_bare_layers_to_blocks()
        _check_bare_layers(model, config)
        if self.expert_groups is not None and self.zero_stage < 3:
            model.expert_marker = internals.ExpertMarker(moe_layers(model)[0].router.num_experts)
        if self.zero_stage == 3:
            for block in set(self.blocks) - {flat.block for flat in self.flats}:
                block.register_forward_pre_hook(internals.require_input_gradient)

        trained = [placed for placed in self.placements if placed.parameter.requires_grad]
        if not trained:
            raise UserError("Every parameter of the model is frozen, so there is nothing to train.")
        members: dict[GroupSettings, list[nn.Parameter]] = {}
        for placement in trained:
            if placement.first == 0:
                members.setdefault(parameter_settings[placement.name], []).append(placement.parameter)
        groups = [settings.as_group() | {"params": parameters} for settings, parameters in members.items()]
        self.optimizer = build_optimizer(config.optimizer, internals.with_experts_apart(groups))
        self.engine = internals.initialize(model, self.optimizer, self.settings, self.blocks, self.flats)
        self.counters = GroupCounters(self.optimizer)
        # The cache would keep a 16-bit copy of every gathered weight until the forward pass ends.
        torch.set_autocast_cache_enabled(False)

        self.stage: Stage
        if self.zero_stage == 0:
            replicas = self.expert_groups.replicas if self.expert_groups else None
            self.stage = Replicated(self.engine, trained, replicas, config.optimizer.max_grad_norm)
        else:
            self.stage = Partitioned(self.engine, trained, list({flat.block for flat in self.flats}))
        self.optimizer_flops = 0  # Of a step, on all ranks. Work on single elements is not counted.
        if isinstance(self.optimizer, Muon):
            self.optimizer.lay_out(matrices, self.stage.owned, cluster)
            self.optimizer_flops = self.optimizer.flops_per_step

    def begin_step(self, learning_rate: float) -> None:
        self.counters.begin_step()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_scale"]

    def apply_step(self, loss_scale: float) -> Tensor | None:
        """See `Stage.apply_step`."""
        grad_norm = self.stage.apply_step(loss_scale)
        if grad_norm is not None and isinstance(self.optimizer, Muon):
            self.optimizer.step_matrices()
            self.stage.publish()
        return grad_norm


class FrozenModel(PlacedModel):
    """A teacher, or a copy of the model with the EMA weights. It runs in eval mode, without gradients."""

    def __init__(
        self,
        model: Any,
        job: TrainingJob,
        plan: RunPlan,
        cluster: Cluster,
        follows: ShardedModel | None = None,
    ) -> None:
        """A copy is laid out like the model that it `follows`, so that their shards line up."""
        # Below stage 3 weights are whole, and DeepSpeed has nothing to do.
        is_sharded = job.config.parallel.zero_stage == 3
        parameter_settings = follows.parameter_settings if follows else {}
        model.requires_grad_(False).eval()
        flattens = job.flattens_blocks and is_sharded
        super().__init__(model, job.config, plan, cluster, parameter_settings, flattens, follows is None)
        self._add_bare_layers_to_blocks()
        self.device, self.dtype = cluster.device, DTYPES[plan.precision]
        self.engine = (
            internals.initialize(model, None, self.settings, self.blocks, self.flats) if is_sharded else None
        )

    @torch.no_grad()
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.engine is not None:
            return self.engine(*arguments, **options)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.module(*arguments, **options)

    def follow(self, model: ShardedModel, values: Sequence[Tensor]) -> None:
        """Take `values` for the shards that `model` owns, and its buffers. All ranks call this together."""
        owned = {shard.name: (shard, part) for shard, part in zip(model.stage.owned, values, strict=True)}
        if self.engine is not None:
            internals.forget_gathered_weights(self.engine)
            for placement in self.placements:  # The two models' shards line up.
                if placement.name in owned:
                    internals.local_range(placement)[1].copy_(owned[placement.name][1])
        else:
            self._assemble(owned, unchanged={placement.name for placement in model.frozen})
        for name, buffer in stored_buffers(model.module).items():
            self.module.get_buffer(name).copy_(buffer)

    def _assemble(self, owned: dict[str, tuple[Shard, Tensor]], unchanged: set[str]) -> None:
        """Build whole weights from the shards.

        Each element has one owner, so an all-reduce with the other ranks' zeros is exact.
        """
        sums = []
        for placement in self.placements:
            if placement.name in unchanged:
                continue
            start, weights = internals.local_range(placement)
            weights.zero_()
            if placement.name in owned:
                shard, values = owned[placement.name]
                weights[shard.start - start : shard.stop - start].copy_(values)
            group = self.expert_groups.replicas if self.expert_groups and placement.is_split else None
            sums.append(dist.all_reduce(weights, group=group, async_op=True))
        for work in sums:
            work.wait()


def _check_size(model: nn.Module, cluster: Cluster) -> None:
    """Refuse a model that no layout could fit.

    Otherwise the system would grant the memory and later kill the job.
    """
    weights = list(model.parameters())
    # The minimum for any precision and optimizer: 16 bits, plus a master copy and a gradient if trained.
    needed = sum(each.numel() * (8 if each.requires_grad else 2) for each in weights) / cluster.ranks
    if needed > (memory := total_memory(cluster.device)):
        raise UserError(
            f"The model's {sum(each.numel() for each in weights):,} weights need at least "
            f"{needed / 2**30:,.0f} GiB on each rank, and a rank has {memory / 2**30:,.0f}.\n"
            "Make it smaller, or use more ranks. `moediff plan` shows what fits."
        )


def _apply_options(model: Any, config: RunConfig) -> None:
    if config.parallel.sequence_parallel > 1 and not hasattr(model, HOOK):
        raise UserError(
            f"parallel.sequence_parallel needs a model with {HOOK}(), and {type(model).__name__} has none.\n"
            "Set it to 1. docs/3-scale/parallelism.md lists the models that have one, and how to write it."
        )
    options = {
        "activation_checkpointing": "enable_gradient_checkpointing",
        "compile": "compile_blocks",
    }
    for key, method in options.items():
        if not getattr(config.train, key):
            continue
        if not hasattr(model, method):
            raise UserError(
                f"train.{key} needs a model with {method}(), and {type(model).__name__} has none."
            )
        getattr(model, method)()


def _muon_matrices(model: nn.Module, job: TrainingJob) -> dict[str, MatrixShape]:
    matrices = {
        name: shape
        for name, shape in hidden_matrices(model, job.network.blocks(model)).items()
        if not matches_any(name, job.config.optimizer.no_muon)
    }
    if matrices:
        return matrices
    raise UserError(
        "optimizer.name=muon is for the linear layers, convolutions and experts in a model's blocks, and "
        "this run trains none.\nUse adamw, or name your blocks' classes in the model's `_no_split_modules`."
    )


def _check_bare_layers(model: nn.Module, config: RunConfig) -> None:
    for name, layer in bare_layers(model).items():
        if config.parallel.sequence_parallel > 1 and layer.sequence is None:
            raise UserError(
                f"With parallel.sequence_parallel, the MoELayer {name} would take a slice of the tokens for "
                f"a whole sample.\nCall layer.{HOOK}(group) in your model's {HOOK}()."
            )


def _largest_part(model: nn.Module, blocks: list[nn.Module]) -> int:
    """The most parameters that are gathered at once. A model without blocks is gathered layer by layer."""
    return max(
        sum(parameter.numel() for parameter in module.parameters(recurse=bool(blocks)))
        for module in blocks or model.modules()
    )


def _checked_settings(config: RunConfig, plan: RunPlan, largest_block: int, flattens: bool) -> dict[str, Any]:
    settings = complete_settings(
        plan.deepspeed_file, config, plan.layout, plan.precision, largest_block, plan.keeps_gathered, flattens
    )
    try:
        internals.check_settings(settings)
    except Exception as error:  # DeepSpeed reports bad settings with exceptions of many types.
        reason = " ".join(
            line.strip() for line in str(error).splitlines() if "errors.pydantic.dev" not in line
        )
        raise UserError(f"DeepSpeed refuses {plan.deepspeed_file.path}: {reason}") from error
    return settings
