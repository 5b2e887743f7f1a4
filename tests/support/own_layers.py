"""Routers, attention and norms as a researcher would write them, outside the package."""

import torch
import torch.nn.functional as F
from torch import nn

import moediff

EXAMPLE_ROUTER = "examples.own_router.router.SigmoidRouter"


class MlpRouter(moediff.Router):
    """Has layers, a frozen parameter, an unsaved table, a loss, a metric and a statistic."""

    class Settings:
        width: int = 6
        z_weight: float = 0.1

    def __init__(self, hidden_size, config):
        super().__init__(hidden_size, config)
        width = self.settings.width
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, width),
            nn.Tanh(),
            nn.Linear(width, width, bias=False),
        )
        self.projection = nn.Parameter(torch.randn(width, config.num_experts), requires_grad=False)
        self.register_buffer("offsets", torch.linspace(0, 0.1, config.num_experts), persistent=False)
        self.register_buffer("average", torch.zeros(config.num_experts))

    def route(self, tokens, routed, context):
        logits = self.mlp(tokens) @ self.projection + self.offsets - self.average
        gate, expert = logits.softmax(-1).topk(self.config.experts_per_token)
        return self.token_choice(
            gate,
            expert,
            losses={"z": self.settings.z_weight * logits.logsumexp(-1).square().mean()},
            metrics={"top_gate": gate[..., 0].mean()},
            statistic=logits.mean((0, 1)),
        )

    def observe(self, statistic):
        self.average.lerp_(statistic, 0.5)


class ThresholdRouter(moediff.Router):
    """Every expert takes the tokens that it scores above one half."""

    experts_choose = True

    def __init__(self, hidden_size, config):
        super().__init__(hidden_size, config)
        self.scorer = nn.Linear(hidden_size, config.num_experts)

    def route(self, tokens, routed, context):
        scores = self.scorer(tokens).sigmoid()
        return self.expert_choice(scores, scores > 0.5)


class LocalRopeAttention(nn.Module):
    """2-D RoPE, without support for sequence parallelism."""

    class Settings:
        base: float = 10_000

    def __init__(self, hidden_size, num_heads, head_dim):
        super().__init__()
        self.num_heads, self.attend = num_heads, F.scaled_dot_product_attention
        self.qkv = nn.Linear(hidden_size, 3 * num_heads * head_dim)
        self.proj = nn.Linear(num_heads * head_dim, hidden_size)
        frequencies = self.settings.base ** -(torch.arange(head_dim // 4) / (head_dim // 4))
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, tokens, grid):
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        angles = (grid.positions[:, :, None] * self.frequencies).flatten(1)
        mixed = self.attend(rotate(query, angles), rotate(key, angles), value)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class RopeAttention(LocalRopeAttention):
    def configure_sequence_parallel(self, group):
        self.attend = group.attention


def rotate(x, angles):
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)


class RmsNorm(nn.RMSNorm):
    class Settings:
        eps: float = 1e-6

    def __init__(self, hidden_size):
        super().__init__(hidden_size, self.settings.eps)
