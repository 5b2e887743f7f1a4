"""The router of DSMoE (Liu et al., "Efficient Training of Diffusion Mixture-of-Experts Models",
arXiv 2512.01252).

Each token takes the experts with the highest sigmoid scores. A bias for each expert balances the load
without an auxiliary loss (Wang et al., arXiv 2408.15664). It changes the choice, but not the gates.
"""

from typing import Any

import torch
from torch import Tensor, nn

import moediff


class SigmoidRouter(moediff.Router):
    class Settings:
        scale: float = 2.0  # The sum of a token's gates.
        bias_rate: float = 0.001  # How far a bias moves in one step. DSMoE's released code amounts to 0.

    bias: Tensor

    def __init__(self, hidden_size: int, config: Any) -> None:
        super().__init__(hidden_size, config)
        self.weight = nn.Parameter(torch.randn(config.num_experts, hidden_size) * (2 / hidden_size) ** 0.5)
        self.register_buffer("bias", torch.zeros(config.num_experts))

    def route(self, tokens: Tensor, routed: Tensor, context: Any) -> Any:
        scores = (tokens @ self.weight.T).sigmoid()  # [samples, tokens, experts]
        expert = (scores + self.bias).topk(self.config.experts_per_token).indices
        gate = scores.gather(-1, expert)
        if self.config.experts_per_token > 1:  # A single normalised gate would be constant.
            gate = gate / gate.sum(-1, keepdim=True)
        counts = torch.zeros_like(scores).scatter_(-1, expert, 1.0).sum(1)
        return self.token_choice(
            self.settings.scale * gate,
            expert,
            statistic=(counts * routed[:, None]).sum(0),
            metrics={"largest_bias": self.bias.abs().max()},
        )

    def observe(self, statistic: Tensor) -> None:
        """Called after each optimizer step, with the counts averaged over all ranks and micro-batches."""
        mean = statistic.mean()
        is_uneven = ~torch.isclose(statistic, mean, rtol=1e-6)  # Averaging may round a tie.
        self.bias += self.settings.bias_rate * (mean - statistic).sign() * is_uneven
