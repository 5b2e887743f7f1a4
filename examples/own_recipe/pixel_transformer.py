from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PixelTransformer(nn.Module):
    """From [B, 64, channels] to [B, 64]: every pixel is a token."""

    group: Any = None

    def __init__(self, channels: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.positions = heads, nn.Parameter(torch.randn(1, 64, width))
        self.embed, self.qkv = nn.Linear(channels, width), nn.Linear(width, 3 * width, bias=False)
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 1))

    def configure_sequence_parallel(self, group: Any) -> None:
        self.group = group

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = self.embed(pixels) + self.positions
        if self.group:
            tokens = self.group.split(tokens)
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attention = self.group.attention if self.group else F.scaled_dot_product_attention
        tokens = tokens + attention(query, key, value).transpose(1, 2).flatten(2)
        output = self.head(tokens).squeeze(2)
        return self.group.gather(output) if self.group else output
