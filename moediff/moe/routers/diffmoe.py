"""DiffMoE (Shi et al.): each expert picks its tokens from the pool of a whole routing group."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moediff.kernels.weights import MlpShape
from moediff.moe.config import DiffMoEConfig
from moediff.moe.context import RoutingContext
from moediff.moe.initializers import Initializer
from moediff.moe.routers.linear import SoftmaxRouter, tokens_per_expert, top_mask
from moediff.moe.routers.routing import Routing

THRESHOLD_DECAY = 0.95


class DiffMoERouter(SoftmaxRouter):
    """In training, every expert takes equally many tokens, and a predictor learns which.

    In eval mode an expert takes as many tokens as the predictor rates above its `threshold`.
    A threshold of 0 has not been measured yet, and its expert keeps the training capacity.
    """

    config: DiffMoEConfig
    threshold: Tensor
    experts_choose = True

    def __init__(self, hidden_size: int, config: DiffMoEConfig) -> None:
        super().__init__(hidden_size, config)
        self.predictor = nn.Sequential(
            nn.Linear(hidden_size, hidden_size), nn.SiLU(), nn.Linear(hidden_size, config.num_experts)
        )
        self.register_buffer("threshold", torch.zeros(config.num_experts))

    def initial_tensor(self, name: str, values: Initializer) -> Tensor:
        if name == "weight":
            return super().initial_tensor(name, values)
        return values.xavier() if name.endswith(".weight") else values.constant(0)

    def expert_shapes(self, dense: MlpShape) -> tuple[MlpShape, MlpShape]:
        return dense, MlpShape(self.hidden_size, 8 * self.hidden_size, swiglu=False)

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        scores = self.scores(tokens)
        logits = self.predictor(tokens.detach())
        pooled = context.pool(torch.cat([scores, logits.sigmoid()], dim=-1))
        pooled_scores, pooled_demand = pooled.chunk(2, dim=-1)
        groups, pool_size, _ = pooled_scores.shape
        capacity = self.config.capacity(context.step if self.training else None)
        count = tokens_per_expert(pool_size, self.num_experts, capacity)

        if not self.training:
            counts = torch.where(self.threshold > 0, (pooled_demand > self.threshold).sum(1), count)
            place = pooled_scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
            return self.expert_choice(scores, context.own_part(place < counts[:, None], len(tokens)))

        taken = context.own_part(top_mask(pooled_scores, count, dim=1), len(tokens))
        loss = F.binary_cross_entropy_with_logits(logits, taken.float())
        lowest_demand_served = pooled_demand.topk(count, dim=1, sorted=False).values.amin(1)
        # If the pool spans ranks, the number of rows on this rank is not known in advance.
        max_rows = context.row_bound(groups * self.num_experts * count) if context.ranks is None else None
        return self.expert_choice(
            scores,
            taken,
            max_rows,
            losses={"capacity": self.config.predictor_weight * loss},
            metrics={"predictor_accuracy": ((logits > 0) == taken).float().mean()},
            statistic=lowest_demand_served.mean(0),
        )

    def observe(self, statistic: Tensor) -> None:
        average = self.threshold.lerp(statistic, 1 - THRESHOLD_DECAY)
        self.threshold.copy_(torch.where(self.threshold > 0, average, statistic))

    def multiply_adds(self, tokens: int) -> int:
        """The predictor reads detached tokens, so its first layer computes no gradient for its input."""
        return super().multiply_adds(tokens) - tokens * self.hidden_size**2

    def saved_values(self) -> int:
        """The predictor also keeps its hidden layer, before and after the activation."""
        return super().saved_values() + 2 * self.hidden_size
