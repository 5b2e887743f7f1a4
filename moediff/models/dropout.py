"""Dropout that is a function of a seed for each sample, so that no layout or recomputation changes a mask."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from moediff.seeding import random_stream

SEED_LIMIT = 2**31


class SeededDropout(nn.Module):
    """Dropout whose mask is a multiply-shift hash (Dietzfelbinger et al.) of a random word for each element.

    It takes one integer product, and gives the same masks on every device.
    """

    def __init__(self, probability: float, name: str) -> None:
        super().__init__()
        self.probability = probability
        self.salt = int(random_stream(0, "dropout", name).integers(SEED_LIMIT)) | 1
        self.seeds: Tensor | None = None  # int32 [B], for the next call alone.

    def forward(self, x: Tensor) -> Tensor:
        seeds, self.seeds = self.seeds, None
        if seeds is None or not (self.training and self.probability):
            return x
        # Products wrap around, and one with an odd number leaves the words uniform.
        hashes = _words(x.shape[1:].numel(), x.device) * ((2 * seeds[:, None] + 1) * self.salt)
        is_kept = hashes >= int(self.probability * 2**32) - 2**31
        return x * is_kept.view(x.shape) / (1 - self.probability)


@lru_cache(maxsize=64)
def _words(count: int, device: torch.device) -> Tensor:
    words = random_stream(0, "dropout words").integers(-(2**31), 2**31, count, dtype=np.int32)
    return torch.from_numpy(words).to(device)
