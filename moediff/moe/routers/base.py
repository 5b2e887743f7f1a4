"""`moediff.Router`, the base class of the built-in routers and of users' own."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from moediff.errors import UserError
from moediff.kernels.weights import MlpShape
from moediff.moe.context import RoutingContext
from moediff.moe.routers.routing import LossTerms, Routing, check_routing
from moediff.moe.user_modules import user_module, weights_in_fp32


class Gating(NamedTuple):
    """How a layer starts when its experts are copies of a dense MLP. The default is an exact start."""

    output_scale: float = 1  # Multiplies the routed experts' outputs, to undo the gates.
    weight_scales: Mapping[str, float] = {}  # Multiply the router's initial tensors, by name.
    verdict: str = "The MoE layers compute exactly what the MLPs did"  # For the log.


class Router(nn.Module):
    """Decides which experts take each token. Name a subclass as a config's `model.moe.router`.

    A subclass makes its parameters and buffers in `__init__`, and implements `route`. A nested class
    `Settings` declares, by annotations and defaults, the keys of `model.moe.settings`.
    """

    experts_choose: ClassVar[bool] = False  # Whether `route` returns `expert_choice`.
    has_even_load: ClassVar[bool] = False  # Whether all experts take equally many of each sample's tokens.
    allows_swiglu: ClassVar[bool] = True  # If not, the whole model ignores `model.use_swiglu`.

    settings: Any  # The values of `Settings`. They are there before `__init__` runs.

    def __init__(self, hidden_size: int, config: Any) -> None:
        """`config` is the section `model.moe`."""
        super().__init__()
        self.hidden_size, self.config, self.num_experts = hidden_size, config, config.num_experts
        self._has_routed = False

    # What a subclass implements

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        """Return `token_choice` or `expert_choice` for `tokens` [B, T, D]. It must change no state.

        It runs in fp32. `routed` [B] is false for the samples that go to the unconditional expert instead.
        """
        raise NotImplementedError

    def observe(self, statistic: Tensor) -> None:
        """Update buffers after an optimizer step, from the mean `statistic` of the step's global batch."""
        raise UserError(f"{type(self).__name__} returns a statistic, so it needs observe(self, statistic).")

    def group_losses(self, terms: LossTerms, routed: Tensor, context: RoutingContext) -> dict[str, Tensor]:
        """Turn the `loss_terms` of L layers, stacked along the second axis, into losses summed over them.

        This needs one collective for the whole model. It runs outside the block, without the weights.
        """
        raise UserError(f"{type(self).__name__} returns loss_terms, so it needs group_losses().")

    def expert_shapes(self, dense: MlpShape) -> tuple[MlpShape, MlpShape]:
        """The default shapes of a routed and of the shared expert, given the MLP that they replace."""
        return dense, dense

    def upcycled_gating(self) -> Gating | None:
        """Return a `self.Gating`. With None, the output scale is fitted to the gates of random tokens."""
        return None

    Gating: ClassVar = Gating  # So that a user's router needs no further import.

    def multiply_adds(self, tokens: int) -> int:
        """The router's own cost for `tokens` tokens, in the forward and the backward pass together."""
        return 3 * tokens * sum(weight.numel() for weight in self.parameters() if weight.dim() > 1)

    def saved_values(self) -> int:
        """How many fp32 values the router keeps for the backward pass, for each token."""
        return 3 * self.num_experts

    # What `route` returns

    def token_choice(self, gate: Tensor, expert: Tensor, **extras: Any) -> Routing:
        """Each token goes to the experts `expert` [B, T, K], whose outputs are weighted by `gate`.

        The `extras` are `losses` and `metrics` (dicts of scalars), `statistic` and `loss_terms`.
        """
        return Routing(gate, expert, self.num_experts, expert.numel(), **extras)

    def expert_choice(
        self, scores: Tensor, taken: Tensor, max_rows: int | None = None, **extras: Any
    ) -> Routing:
        """Each expert takes the tokens where the mask `taken` [B, T, E] is true, weighted by `scores`.

        `max_rows` bounds the number of true entries. Without it the host waits for a GPU to count them.
        """
        count = self.num_experts
        if taken.dtype != torch.bool or taken.shape[-1] != count:
            raise UserError(f"{type(self).__name__}: expert_choice() needs a boolean mask [B, T, {count}].")
        expert = torch.where(taken, torch.arange(count, device=scores.device), count)
        return Routing(scores, expert, count, max_rows, **extras)

    # What the layer calls

    def forward(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        route = self.route if user_module(self) is None else self._route_with_checks
        with torch.autocast(tokens.device.type, enabled=False):
            routing = route(tokens.float(), routed, context)
        if self.config.normalize_gates:
            routing = routing.normalized()
        if self.config.has_unconditional_expert:
            expert = torch.where(routed.view(-1, 1, 1), routing.expert, self.num_experts)
            routing = routing._replace(expert=expert)
        if not self.training:
            return routing._replace(losses={}, metrics={}, statistic=None, loss_terms=None)
        if not routing.loss_terms or context.defers_losses:
            return routing
        losses = self.finish_losses([routing.loss_terms], routed, context) | routing.losses
        return routing._replace(losses=losses, loss_terms=None)

    def finish_losses(
        self, layers: Sequence[LossTerms], routed: Tensor, context: RoutingContext
    ) -> dict[str, Tensor]:
        """The summed `group_losses` of `layers` that all have this router's config."""
        with torch.autocast(routed.device.type, enabled=False):
            terms = {name: torch.stack([layer[name] for layer in layers], dim=1) for name in layers[0]}
            return self.group_losses(terms, routed, context)

    def _route_with_checks(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        name, is_eager = type(self).__name__, not torch.compiler.is_compiling()
        with weights_in_fp32(self):
            watched = dict(self.named_buffers()) if is_eager and self.training else {}
            versions = {key: buffer._version for key, buffer in watched.items()}
            routing = self.route(tokens, routed, context)
            for key, buffer in watched.items():
                if self.get_buffer(key) is not buffer or buffer._version != versions[key]:
                    raise UserError(
                        f"{name}.route() changed the buffer {key}, which would then differ between ranks.\n"
                        "Return a statistic instead, and update the buffer in observe()."
                    )
        reads_values = is_eager and not tokens.is_meta and (tokens.is_cpu or not self._has_routed)
        check_routing(name, routing, tokens, reads_values)
        if reads_values:
            self._has_routed = True
        return routing
