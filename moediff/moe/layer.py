"""`moediff.MoELayer`: the one MoE layer, in our DiT and in users' own models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moediff.config.limits import Width
from moediff.config.section import Section, validate
from moediff.distributed.sequence import SequenceGroup
from moediff.errors import UserError
from moediff.kernels.plan import Choice
from moediff.kernels.selection import KernelModule
from moediff.kernels.weights import MlpShape, matmul_dtype
from moediff.moe.config import MlpKind, MoEConfig
from moediff.moe.context import RoutingContext
from moediff.moe.dispatch import Exchange
from moediff.moe.experts import Experts, FeedForward
from moediff.moe.initializers import materialize, parameter_device, seed_from_torch
from moediff.moe.routers.building import build_router
from moediff.moe.routers.routing import LossTerms
from moediff.moe.shapes import shape_of_kind
from moediff.moe.weights import LayerWeights


class LayerOutput(NamedTuple):
    tokens: Tensor
    losses: dict[str, Tensor]
    statistic: Tensor | None
    metrics: dict[str, Tensor]  # For the log; empty in eval mode.
    loss_terms: LossTerms | None = None  # If the context defers losses.


class Listener(Protocol):
    """Serves a layer that is called without a context. See `RoutingScope`."""

    def context(self) -> RoutingContext: ...

    def report(self, output: LayerOutput) -> None: ...


class _Arguments(Section):
    hidden_size: Width
    width: Width | None
    swiglu: bool
    mlp: MlpKind
    moe: MoEConfig


class MoELayer(KernelModule):
    """A mixture of experts that replaces an MLP of `width` hidden units, by default 4 × `hidden_size`.

    The `keys` are those of `model.moe`, and `config` is that whole section instead. `swiglu` and `mlp` are
    `model.use_swiglu` and `model.mlp`. The initial weights come from torch's global seed. In a run, the
    engine splits the experts and adds the router's losses.

    >>> block.ff = MoELayer(1152, 4608, router="token_choice", num_experts=8, experts_per_token=2)
    """

    # The layer's number in the log and in reports. By default, that is its place among the MoE layers.
    block_index: int | None = None

    def __init__(
        self,
        hidden_size: int,
        width: int | None = None,
        *,
        swiglu: bool = False,
        mlp: MlpKind = "standard",
        config: MoEConfig | None = None,
        **keys: Any,
    ) -> None:
        super().__init__()
        if config is not None and keys:
            raise UserError("MoELayer takes either a config or single keys, not both.")
        if "interleave" in keys:
            raise UserError("interleave chooses the blocks of a DiT, and means nothing for one MoELayer.")
        if config is None:
            arguments = {"hidden_size": hidden_size, "width": width, "swiglu": swiglu, "mlp": mlp}
            config = validate(_Arguments, arguments | {"moe": keys}).moe
        self.config, device = config, parameter_device()

        with torch.device("meta"):
            self.router = build_router(hidden_size, config)
            if swiglu and not self.router.allows_swiglu:
                raise UserError(f"The router {config.router} has only GELU experts. Leave out swiglu.")
            dense = MlpShape(hidden_size, width or 4 * hidden_size, swiglu)
            expert, shared = (shape_of_kind(shape, mlp) for shape in self.router.expert_shapes(dense))
            if config.shares_whole_mlp:
                shared = shape_of_kind(dense, mlp)
                _require_room(config.shared_width, shared)
            expert = expert._replace(width=config.expert_width or expert.width)
            shared = shared._replace(width=config.shared_width or shared.width)
            self.experts = Experts(config.num_experts, expert)
            self.unconditional = Experts(1, expert) if config.has_unconditional_expert else None
            self.shared = FeedForward(shared) if config.shared_expert else None
        self.expert_ranks: ProcessGroup | None = None
        self.sequence: SequenceGroup | None = None
        self.listener: Listener | None = None
        if device.type != "meta":
            materialize(self, LayerWeights(self, "layer", seed_from_torch()), device, "layer.")

    def configure_sequence_parallel(self, group: SequenceGroup) -> None:
        """From now on, the layer is called with this rank's slice of each sample's tokens."""
        self.sequence = group

    def split_experts(self, group: ProcessGroup) -> None:
        """Keep this rank's share of the routed experts, and reach the others through `group`."""
        count = self.experts.count // group.size()
        self.experts.keep_only(group.rank() * count, count)
        self.expert_ranks = group

    def forward(
        self,
        tokens: Tensor,
        is_null: Tensor | None = None,
        context: RoutingContext | None = None,
        *,
        router_input: Tensor | None = None,
    ) -> Any:
        """From `tokens` [B, ..., D] to a tensor of the same shape, in the dtype of the matmuls.

        `is_null` [B] marks the samples for the unconditional expert. A model that passes a `context` and
        tokens [B, T, D] gets a `LayerOutput` instead, and deals with the losses itself.
        With `router_input` [B, T, C], the router reads that in place of the tokens.
        """
        if is_null is None:
            is_null = torch.zeros(tokens.shape[:1], dtype=torch.bool, device=tokens.device)
        if context is not None:
            return self._compute(tokens, is_null, context, router_input)
        context = self.listener.context() if self.listener else RoutingContext()
        self._check_inputs(tokens, is_null, context)
        by_sample = tokens.reshape(len(tokens), -1, tokens.shape[-1])
        output = self._compute(by_sample, is_null, replace(context, sequence=self.sequence), router_input)
        if self.listener:
            self.listener.report(output)
        return output.tokens.view(tokens.shape)

    def _check_inputs(self, tokens: Tensor, is_null: Tensor, context: RoutingContext) -> None:
        size, group = self.router.hidden_size, context.group_size
        if tokens.dim() < 2 or tokens.shape[-1] != size or not tokens.numel():
            raise UserError(f"This MoELayer takes tokens [samples, ..., {size}], not {list(tokens.shape)}.")
        if is_null.dtype != torch.bool or is_null.shape != tokens.shape[:1]:
            raise UserError(f"is_null must be a boolean tensor of the shape [{len(tokens)}].")
        if context.ranks is None and group and len(tokens) % group:
            raise UserError(
                f"An MoELayer was called with {len(tokens)} samples, which are not whole routing groups of "
                f"{group}.\nPass it the whole micro-batch, or lower train.routing_group_size."
            )

    def _compute(
        self, tokens: Tensor, is_null: Tensor, context: RoutingContext, router_input: Tensor | None
    ) -> LayerOutput:
        routing = self.router(
            tokens if router_input is None else router_input, self.routed_samples(is_null), context
        )
        choice = routing.choice
        experts: Any = self.experts
        if not isinstance(experts, Experts):  # peft has wrapped them.
            experts = experts.get_base_layer()
        x = tokens.flatten(0, 1).to(matmul_dtype(experts.up_weight))
        is_static = self.expert_ranks is None and choice.max_rows is not None
        total = (self._on_this_rank if is_static else self._with_counted_rows)(x, choice, is_null)
        metrics = {"expert_load": choice.load(), **routing.metrics} if self.training else {}
        return LayerOutput(
            total.view(tokens.shape), routing.losses, routing.statistic, metrics, routing.loss_terms
        )

    def finish_losses(
        self, layers: Sequence[LossTerms], is_null: Tensor, context: RoutingContext
    ) -> dict[str, Tensor]:
        """The deferred losses of `layers`, which all have this layer's config."""
        return self.router.finish_losses(layers, self.routed_samples(is_null), context)

    def routed_samples(self, is_null: Tensor) -> Tensor:
        return torch.ones_like(is_null) if self.unconditional is None else ~is_null

    def _on_this_rank(self, x: Tensor, choice: Choice, is_null: Tensor) -> Tensor:
        nulls = None
        # Counting the null samples makes a GPU wait, and gives `torch.compile` shapes that keep changing.
        if self.unconditional is not None and not torch.compiler.is_compiling():
            nulls = int(is_null.sum()) if self.backend(x).counts_rows else None
        return self.experts(x, choice, self._add_unconditional(x, is_null, nulls, self._shared(x)))

    @torch.compiler.disable  # The number of rows changes from step to step.
    def _with_counted_rows(self, x: Tensor, choice: Choice, is_null: Tensor) -> Tensor:
        if self.expert_ranks is None:
            return self._on_this_rank(x, choice, is_null)
        # The replicated experts work while the rows travel. The backward pass overlaps likewise.
        exchange = Exchange(x, choice, is_null, self.experts, self.expert_ranks)
        total = self._shared(x)
        exchange.apply_experts()
        total = self._add_unconditional(x, is_null, exchange.nulls, total)
        return exchange.combine(total)

    def _shared(self, x: Tensor) -> Tensor | None:
        return None if self.shared is None else self.shared(x)

    def _add_unconditional(
        self, x: Tensor, is_null: Tensor, nulls: int | None, total: Tensor | None
    ) -> Tensor | None:
        """Add the unconditional expert's output. If `nulls` is known, only those samples' rows are read."""
        if self.unconditional is None:
            return total
        if nulls is None:
            # A slot holds the only expert, 0, in a null sample, and is empty in the others.
            expert = (~is_null).long()[:, None].expand(-1, len(x) // len(is_null)).reshape(-1, 1)
            choice = Choice(expert, torch.ones_like(expert, dtype=torch.float32), 1, len(x))
            return self.unconditional(x, choice, total, sparse=True)
        samples = x.view(len(is_null), -1)
        chosen = is_null.argsort(descending=True, stable=True)[:nulls]
        rows = self.unconditional(samples.index_select(0, chosen).view(-1, x.shape[1]), None)
        total = torch.zeros_like(samples) if total is None else total.view(samples.shape)
        return total.index_add(0, chosen, rows.view(nulls, samples.shape[1])).view(x.shape)


def _require_room(shared_width: int | None, dense: MlpShape) -> None:
    if shared_width is not None and shared_width < dense.width:
        raise UserError(
            f"For exact upcycling the shared expert must hold the MLP's {dense.width} units, but "
            f"model.moe.shared_width is {shared_width}.\n"
            "Leave it out, or set model.moe.exact_upcycling=false."
        )


def moe_layers(model: nn.Module) -> list[MoELayer]:
    return [module for module in model.modules() if isinstance(module, MoELayer)]
