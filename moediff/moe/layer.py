"""The one MoE layer. The families differ in their router, and in the default widths below."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moediff.kernels.plan import Choice
from moediff.kernels.selection import KernelModule
from moediff.kernels.weights import MlpShape, matmul_dtype
from moediff.moe.config import DiffMoEConfig, MoEConfig, ProMoEConfig
from moediff.moe.context import RoutingContext
from moediff.moe.dispatch import Exchange
from moediff.moe.experts import Experts, FeedForward
from moediff.moe.routers.base import LossTerms, Router, token_choice
from moediff.moe.routers.diffmoe import DiffMoERouter
from moediff.moe.routers.expert_choice import ExpertChoiceRouter
from moediff.moe.routers.promoe import ProMoEExpertChoiceRouter, ProMoETokenChoiceRouter
from moediff.moe.routers.token_choice import TokenChoiceRouter

ROUTERS: dict[str, Callable[[int, Any], Router]] = {
    "token_choice": TokenChoiceRouter,
    "expert_choice": ExpertChoiceRouter,
    "diffmoe": DiffMoERouter,
    "promoe_tc": ProMoETokenChoiceRouter,
    "promoe_ec": ProMoEExpertChoiceRouter,
}


class LayerOutput(NamedTuple):
    tokens: Tensor
    losses: dict[str, Tensor]
    statistic: Tensor | None
    metrics: dict[str, Tensor]  # For the log; empty in eval mode.
    loss_terms: LossTerms | None = None  # If the context defers losses.


class MoELayer(KernelModule):
    """Takes the place of an MLP of shape `dense`."""

    def __init__(self, dense: MlpShape, config: MoEConfig) -> None:
        super().__init__()
        self.config = config
        expert, shared = _expert_shapes(dense, config)
        has_unconditional = isinstance(config, ProMoEConfig) and config.unconditional_expert
        self.router = ROUTERS[config.router](dense.hidden_size, config)
        self.experts = Experts(config.num_experts, expert)
        self.unconditional = Experts(1, expert) if has_unconditional else None
        self.shared = FeedForward(shared) if config.shared_expert else None
        self.expert_ranks: ProcessGroup | None = None

    def split_experts(self, group: ProcessGroup) -> None:
        """Keep this rank's run of the routed experts, and reach the others through `group`."""
        count = self.experts.count // group.size()
        self.experts.keep_only(group.rank() * count, count)
        self.expert_ranks = group

    def forward(self, tokens: Tensor, is_null: Tensor, context: RoutingContext) -> LayerOutput:
        """`tokens` is [B, T, D], and comes back in the matmuls' dtype. `is_null` [B] marks null labels."""
        routing = self.router(tokens, self.routed_samples(is_null), context)
        choice = routing.choice
        x = tokens.flatten(0, 1).to(matmul_dtype(self.router.weight))
        is_static = self.expert_ranks is None and choice.max_rows is not None
        total = (self._on_this_rank if is_static else self._with_counted_rows)(x, choice, is_null)
        metrics = {"expert_load": choice.load()} if self.training else {}
        if routing.predictor_accuracy is not None:
            metrics["predictor_accuracy"] = routing.predictor_accuracy
        return LayerOutput(
            total.view(tokens.shape), routing.losses, routing.statistic, metrics, routing.loss_terms
        )

    def finish_losses(
        self, layers: Sequence[LossTerms], is_null: Tensor, context: RoutingContext
    ) -> dict[str, Tensor]:
        """The deferred losses of all `layers` that have this one's config."""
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
        # The replicated experts work while the rows travel. Backward takes the same turns in reverse.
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
        """With the number of null samples, only their rows are touched."""
        if self.unconditional is None:
            return total
        if nulls is None:
            gate = x.new_ones(len(is_null), len(x) // len(is_null), 1, dtype=torch.float32)
            choice = token_choice(gate, torch.zeros_like(gate, dtype=torch.long), is_null, 1)
            return self.unconditional(x, choice, total, sparse=True)
        samples = x.view(len(is_null), -1)
        chosen = is_null.argsort(descending=True, stable=True)[:nulls]
        rows = self.unconditional(samples.index_select(0, chosen).view(-1, x.shape[1]), None)
        total = torch.zeros_like(samples) if total is None else total.view(samples.shape)
        return total.index_add(0, chosen, rows.view(nulls, samples.shape[1])).view(x.shape)


def _expert_shapes(dense: MlpShape, config: MoEConfig) -> tuple[MlpShape, MlpShape]:
    """A routed and the shared expert, as each family's published code sizes them."""
    size = dense.hidden_size
    if isinstance(config, ProMoEConfig):
        expert = shared = MlpShape(size, 2 * size, swiglu=False)
    elif isinstance(config, DiffMoEConfig):
        expert, shared = dense, MlpShape(size, 8 * size, swiglu=False)
    else:
        expert, shared = dense, MlpShape(size, size, swiglu=True)
    return (
        expert._replace(width=config.expert_width or expert.width),
        shared._replace(width=config.shared_width or shared.width),
    )


def moe_layers(model: nn.Module) -> list[MoELayer]:
    return [module for module in model.modules() if isinstance(module, MoELayer)]
