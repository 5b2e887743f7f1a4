"""What diffusers' PixArt lacks for training: the paper's initial weights, and self-attention in fp32."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moediff.seeding import random_stream

ZEROED = ("bias", "attn2.to_out.0.weight", "proj_out.weight")
SMALL = ("adaln_single.", "caption_projection.")
# PixArt draws these as one matrix of 3 or 2 times their height, which narrows Xavier's bound.
FUSED = {"attn1.to_q": 3, "attn1.to_k": 3, "attn1.to_v": 3, "attn2.to_k": 2, "attn2.to_v": 2}


class PixArtInitialWeights:
    """A function of the seed and the tensor's name, so that a rank can make any range by itself."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self.shapes, self.seed = {name: tuple(one.shape) for name, one in model.state_dict().items()}, seed

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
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


def use_fp32_self_attention(model: nn.Module) -> bool:
    """Whether `model` has diffusers' transformer blocks, whose self-attention now ignores autocast."""
    blocks: list[Any] = [one for one in model.modules() if type(one).__name__ == "BasicTransformerBlock"]
    for block in blocks:
        block.attn1.set_processor(_Fp32SelfAttention())
    return bool(blocks)


class _Fp32SelfAttention:
    """The projections stay in 16 bits. It is the scores that overflow in fp16."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: None = None,
    ) -> Tensor:
        assert encoder_hidden_states is None
        assert attention_mask is None
        query, key, value = (
            project(hidden_states).unflatten(-1, (attn.heads, -1)).transpose(1, 2)
            for project in (attn.to_q, attn.to_k, attn.to_v)
        )
        with torch.autocast(query.device.type, enabled=False):
            mixed = F.scaled_dot_product_attention(query.float(), key.float(), value.float())
        return attn.to_out[1](attn.to_out[0](mixed.transpose(1, 2).flatten(2).to(query.dtype)))
