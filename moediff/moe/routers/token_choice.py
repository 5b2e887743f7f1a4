"""TC-DiT: each token picks its experts."""

from torch import Tensor

from moediff.moe.config import TokenChoiceConfig
from moediff.moe.context import RoutingContext
from moediff.moe.routers.base import LossTerms, Router, Routing, token_choice
from moediff.moe.routers.losses import balance_loss, balance_terms


class TokenChoiceRouter(Router):
    def __init__(self, hidden_size: int, config: TokenChoiceConfig) -> None:
        super().__init__(hidden_size, config.num_experts)
        self.config = config

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        scores = self.softmax_scores(tokens)
        gate, expert = scores.topk(self.config.experts_per_token)
        terms = {}
        if self.training and self.config.balance_weight:
            terms["balance"] = balance_terms(scores, expert)
        return Routing(token_choice(gate, expert, routed, self.num_experts), {}, loss_terms=terms)

    def group_losses(self, terms: LossTerms, routed: Tensor, context: RoutingContext) -> dict[str, Tensor]:
        return {"load_balance": self.config.balance_weight * balance_loss(terms["balance"], routed, context)}
