"""EC-DiT: each expert picks its tokens within every sample."""

from torch import Tensor

from moediff.moe.config import ExpertChoiceConfig
from moediff.moe.context import RoutingContext
from moediff.moe.routers.linear import SoftmaxRouter, tokens_per_expert, top_mask
from moediff.moe.routers.routing import Routing


class ExpertChoiceRouter(SoftmaxRouter):
    config: ExpertChoiceConfig
    experts_choose = has_even_load = True

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        scores = self.scores(tokens)
        all_scores = context.all_tokens(scores.detach())
        samples, length, _ = all_scores.shape
        capacity = self.config.capacity(context.step if self.training else None)
        count = tokens_per_expert(length, self.num_experts, capacity)
        taken = context.own_tokens(top_mask(all_scores, count, dim=1))
        return self.expert_choice(scores, taken, context.row_bound(samples * self.num_experts * count))
