"""DiffMoE (Shi et al.): each expert picks its tokens from the pool of a whole routing group."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moediff.moe.config import DiffMoEConfig
from moediff.moe.context import RoutingContext
from moediff.moe.routers.base import Router, Routing, expert_choice, tokens_per_expert, top_mask

THRESHOLD_DECAY = 0.95


class Float32Linear(nn.Linear):
    """Computes in fp32 whatever its weights are, and is not sent between ranks in 16 bits."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.float(), self.bias.float())


class DiffMoERouter(Router):
    """In training, every expert takes equally many tokens, and a predictor learns which.

    In eval mode the predictor sets how many each expert takes: those above its `threshold`.
    A threshold of 0 has not been measured yet, and its expert keeps the training capacity.
    """

    threshold: Tensor

    def __init__(self, hidden_size: int, config: DiffMoEConfig) -> None:
        super().__init__(hidden_size, config.num_experts)
        self.config = config
        self.predictor = nn.Sequential(
            Float32Linear(hidden_size, hidden_size), nn.SiLU(), Float32Linear(hidden_size, config.num_experts)
        )
        self.register_buffer("threshold", torch.zeros(config.num_experts))

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        scores = self.softmax_scores(tokens)
        logits = self.predictor(tokens.detach())
        pooled_scores, pooled_demand = context.pool(torch.cat([scores, logits.sigmoid()], dim=-1)).chunk(
            2, dim=-1
        )
        groups, pool_size, _ = pooled_scores.shape
        capacity = self.config.capacity(context.step if self.training else None)
        count = tokens_per_expert(pool_size, self.num_experts, capacity)

        if not self.training:
            counts = torch.where(self.threshold > 0, (pooled_demand > self.threshold).sum(1), count)
            place = pooled_scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
            taken = context.own_part(place < counts[:, None], len(tokens))
            return Routing(expert_choice(scores, taken, None), {})

        taken = context.own_part(top_mask(pooled_scores, count, dim=1), len(tokens))
        loss = F.binary_cross_entropy_with_logits(logits.flatten(0, 1), taken.float())
        lowest_demand_served = pooled_demand.topk(count, dim=1, sorted=False).values.amin(1)
        # A rank's part of a shared pool has no fixed number of rows.
        max_rows = context.row_bound(groups * self.num_experts * count) if context.ranks is None else None
        return Routing(
            expert_choice(scores, taken, max_rows),
            {"capacity": self.config.predictor_weight * loss},
            statistic=lowest_demand_served.mean(0),
            predictor_accuracy=((logits.flatten(0, 1) > 0) == taken).float().mean(),
        )

    def observe(self, statistic: Tensor) -> None:
        average = self.threshold.lerp(statistic, 1 - THRESHOLD_DECAY)
        self.threshold.copy_(torch.where(self.threshold > 0, average, statistic))
