"""What every router returns, and the two ways to choose."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moediff.kernels.plan import Choice
from moediff.moe.context import RoutingContext

# What one layer knows of losses that span its routing group. The first axis of each is B, G or E.
LossTerms = dict[str, Tensor]


class Routing(NamedTuple):
    choice: Choice
    losses: dict[str, Tensor]  # Coefficients included; empty in eval mode.
    statistic: Tensor | None = None  # For `Router.observe`.
    predictor_accuracy: Tensor | None = None
    loss_terms: LossTerms | None = None  # For `Router.finish_losses`.


class Router(nn.Module):
    """Scores tokens against `weight` [E, D]. `forward` changes no state."""

    def __init__(self, hidden_size: int, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size))

    def forward(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        """Route `tokens` [B, T, D] in fp32. `routed` [B] is false where the unconditional expert serves."""
        with torch.autocast(tokens.device.type, enabled=False):
            routing = self.route(tokens.float(), routed, context)
        if not routing.loss_terms or context.defers_losses:
            return routing
        losses = self.finish_losses([routing.loss_terms], routed, context) | routing.losses
        return routing._replace(losses=losses, loss_terms=None)

    def finish_losses(
        self, layers: Sequence[LossTerms], routed: Tensor, context: RoutingContext
    ) -> dict[str, Tensor]:
        """The losses of L layers with this router's config, summed. It takes the operations of one layer."""
        with torch.autocast(routed.device.type, enabled=False):
            terms = {name: torch.stack([layer[name] for layer in layers], dim=1) for name in layers[0]}
            return self.group_losses(terms, routed, context)

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        raise NotImplementedError

    def group_losses(self, terms: LossTerms, routed: Tensor, context: RoutingContext) -> dict[str, Tensor]:
        """`terms` have the layers on their second axis. This runs outside the block, without the weights."""
        raise NotImplementedError

    def observe(self, statistic: Tensor) -> None:
        """Take the mean of `Routing.statistic` over a step's routing groups, once the step is applied."""
        raise NotImplementedError

    def softmax_scores(self, tokens: Tensor) -> Tensor:
        return (tokens @ self.weight.float().T).softmax(-1)


def token_choice(gate: Tensor, expert: Tensor, routed: Tensor, num_experts: int) -> Choice:
    """From each token's picks `expert` [B, T, K]."""
    expert = torch.where(routed.view(-1, 1, 1), expert, num_experts)
    return Choice(expert.flatten(0, 1), gate.flatten(0, 1), num_experts, max_rows=expert.numel())


def expert_choice(scores: Tensor, taken: Tensor, max_rows: int | None) -> Choice:
    """From the mask `taken` [..., E]. Each token has a slot for every expert."""
    num_experts = scores.shape[-1]
    expert = torch.where(taken, torch.arange(num_experts, device=scores.device), num_experts)
    return Choice(expert.reshape(-1, num_experts), scores.reshape(-1, num_experts), num_experts, max_rows)


def tokens_per_expert(tokens: int, num_experts: int, capacity: float) -> int:
    """The papers' rounding, but never so few that an expert would go untrained."""
    return min(max(int(tokens / num_experts * capacity), 1), tokens)


def top_mask(scores: Tensor, count: int, dim: int) -> Tensor:
    """True at the `count` highest scores along `dim`."""
    best = scores.detach().topk(count, dim, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(dim, best, True)
