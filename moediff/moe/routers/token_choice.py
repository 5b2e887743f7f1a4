"""TC-DiT: each token picks its experts."""

from torch import Tensor

from moediff.moe.config import TokenChoiceConfig
from moediff.moe.context import RoutingContext
from moediff.moe.initializers import Initializer
from moediff.moe.routers.base import Gating
from moediff.moe.routers.linear import SoftmaxRouter
from moediff.moe.routers.losses import balance_loss, balance_terms
from moediff.moe.routers.routing import LossTerms, Routing

# Scaling the weight down changes no token's choice, and brings every gate about this close to 1 / E.
UPCYCLED_WEIGHT_SCALE = 1e-3


class TokenChoiceRouter(SoftmaxRouter):
    config: TokenChoiceConfig

    def initial_tensor(self, name: str, values: Initializer) -> Tensor:
        return values.uniform(self.hidden_size**-0.5)

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        scores = self.scores(tokens)
        gate, expert = scores.topk(self.config.experts_per_token)
        terms = {}
        if self.training and self.config.balance_weight:
            terms["balance"] = balance_terms(scores, expert)
        return self.token_choice(gate, expert, loss_terms=terms)

    def group_losses(self, terms: LossTerms, routed: Tensor, context: RoutingContext) -> dict[str, Tensor]:
        return {"load_balance": self.config.balance_weight * balance_loss(terms["balance"], routed, context)}

    def upcycled_gating(self) -> Gating:
        return super().upcycled_gating() or Gating(
            output_scale=self.num_experts / self.config.experts_per_token,
            weight_scales={"weight": UPCYCLED_WEIGHT_SCALE},
            verdict="The MoE layers compute what the MLPs did, to within about 0.1%",
        )
