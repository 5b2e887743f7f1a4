"""The initial weights of the PixArt paper, which diffusers' class lacks."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from moediff.moe.layer import MoELayer
from moediff.moe.weights import LayerWeights
from moediff.seeding import random_stream

ZEROED = ("bias", "attn2.to_out.0.weight", "proj_out.weight")
SMALL = ("adaln_single.", "caption_projection.")
# PixArt initialises these as one matrix of 3 or 2 times their height, which narrows Xavier's bound.
FUSED = {"attn1.to_q": 3, "attn1.to_k": 3, "attn1.to_v": 3, "attn2.to_k": 2, "attn2.to_v": 2}


class PixArtInitialWeights:
    """Values depend only on the seed and the tensor's name, so each rank can make its own range."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self.shapes, self.seed = {name: tuple(one.shape) for name, one in model.state_dict().items()}, seed
        self.moe_layers = [
            LayerWeights(module, name, seed)
            for name, module in model.named_modules()
            if isinstance(module, MoELayer)
        ]

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        if layer := next((each for each in self.moe_layers if name in each.shapes), None):
            return layer(name, start, stop)
        if name.endswith(ZEROED):
            return torch.zeros(stop - start, dtype=torch.float32, device="cpu")
        rows, *others = self.shapes[name]
        columns, random = math.prod(others), random_stream(self.seed, "weights", name)
        if name.endswith("scale_shift_table"):
            values = random.standard_normal(stop, dtype=np.float32) / math.sqrt(columns)
        elif name.startswith(SMALL):
            values = random.standard_normal(stop, dtype=np.float32) * 0.02
        else:
            stacked = FUSED.get(".".join(name.split(".")[-3:-1]), 1)
            values = (2 * random.random(stop, dtype=np.float32) - 1) * math.sqrt(
                6 / (stacked * rows + columns)
            )
        return torch.from_numpy(values[start:])
