"""EC-DiT: each expert picks its tokens within every sample."""

from torch import Tensor

from moediff.moe.config import ExpertChoiceConfig
from moediff.moe.context import RoutingContext
from moediff.moe.routers.base import Router, Routing, expert_choice, tokens_per_expert, top_mask


class ExpertChoiceRouter(Router):
    def __init__(self, hidden_size: int, config: ExpertChoiceConfig) -> None:
        super().__init__(hidden_size, config.num_experts)
        self.config = config

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        scores = self.softmax_scores(tokens)
        all_scores = context.all_tokens(scores.detach())
        samples, length, _ = all_scores.shape
        capacity = self.config.capacity(context.step if self.training else None)
        count = tokens_per_expert(length, self.num_experts, capacity)
        taken = context.own_tokens(top_mask(all_scores, count, dim=1))
        max_rows = context.row_bound(samples * self.num_experts * count)
        return Routing(expert_choice(scores, taken, max_rows), {})
