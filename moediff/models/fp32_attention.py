"""Self-attention in fp32, for any model that is made of diffusers' transformer blocks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def use_fp32_self_attention(model: nn.Module) -> bool:
    """Whether `model` has diffusers' transformer blocks, whose self-attention now ignores autocast."""
    blocks: list[Any] = [one for one in model.modules() if _is_transformer_block(one)]
    for block in blocks:
        block.attn1.set_processor(_Fp32SelfAttention())
    return bool(blocks)


def _is_transformer_block(module: nn.Module) -> bool:
    return any(kind.__name__ == "BasicTransformerBlock" for kind in type(module).__mro__)


class _Fp32SelfAttention:
    """Only the attention runs in fp32, since its scores overflow in fp16. The projections stay in 16 bits."""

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
