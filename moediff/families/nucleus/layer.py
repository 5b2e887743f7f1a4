"""Nucleus-Image's MoE block on our layer: expert choice by the time and the unmodulated token."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from moediff.moe.config import BaseMoEConfig
from moediff.moe.context import RoutingContext
from moediff.moe.layer import MoELayer
from moediff.moe.routers.base import Router
from moediff.moe.routers.linear import top_mask
from moediff.moe.routers.routing import Routing


class NucleusMoEConfig(BaseMoEConfig):
    uses_routing_groups = False

    router: str = "nucleus"
    use_sigmoid: bool
    route_scale: float

    @property
    def class_path(self) -> str:
        return f"{__name__}.{NucleusRouter.__name__}"


class NucleusRouter(Router):
    """It reads the time embedding and the token side by side. A token's gates sum to `route_scale`."""

    config: NucleusMoEConfig
    experts_choose = has_even_load = True

    def __init__(self, hidden_size: int, config: NucleusMoEConfig) -> None:
        super().__init__(hidden_size, config)
        self.weight = nn.Parameter(torch.empty(config.num_experts, 2 * hidden_size))

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        config, logits = self.config, tokens @ self.weight.float().T
        scores = logits.sigmoid() if config.use_sigmoid else logits.softmax(-1)
        samples, length, experts = scores.shape
        count = max(1, math.ceil(config.experts_per_token * length / experts))  # EC-DiT rounds down.
        taken = top_mask(scores, count, dim=1)
        gates = scores * taken
        gates = config.route_scale * gates / (gates.sum(-1, keepdim=True) + 1e-12)
        return self.expert_choice(gates, taken, samples * experts * count)


class NucleusLayer(MoELayer):
    """It is called as diffusers' `NucleusMoELayer` is."""

    @classmethod
    def replacing(cls, block: Any) -> "NucleusLayer":
        config: Any = NucleusMoEConfig(
            num_experts=block.num_experts,
            experts_per_token=block.capacity_factor,
            shared_expert=True,
            use_sigmoid=block.use_sigmoid,
            route_scale=block.route_scale,
        )
        return cls(block.hidden_size, block.moe_intermediate_dim, swiglu=True, config=config)

    def forward(self, tokens: Tensor, unmodulated: Tensor, timestep: Tensor) -> Tensor:  # type: ignore[override]
        time = timestep[:, None].expand_as(unmodulated)
        return super().forward(tokens, router_input=torch.cat([time, unmodulated], dim=-1))
