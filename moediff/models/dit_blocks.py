"""The transformer block and the output head, both conditioned through adaLN-Zero."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moediff.distributed.sequence import SequenceGroup
from moediff.kernels.selection import KernelModule
from moediff.kernels.weights import MlpShape, matmul_dtype
from moediff.models.dit_config import DiTConfig
from moediff.moe.config import ProMoEConfig
from moediff.moe.context import RoutingContext
from moediff.moe.experts import FeedForward
from moediff.moe.layer import LayerOutput, MoELayer


def modulation_terms(linear: nn.Linear, condition: Tensor, count: int) -> tuple[Tensor, ...]:
    """`count` tensors [B, D] in the condition's dtype: in bf16, `1 + scale` would lose a small scale."""
    terms = linear(F.silu(condition).to(matmul_dtype(linear.weight)))
    terms = terms.view(terms.shape[0], count, -1).transpose(0, 1)
    return terms.to(condition.dtype, memory_format=torch.contiguous_format, copy=True).unbind()


class Attention(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.num_heads, self.has_norms = config.num_heads, config.qk_norm
        head_dim = config.head_dim or config.hidden_size // config.num_heads
        self.qkv = nn.Linear(config.hidden_size, 3 * config.num_heads * head_dim)
        self.q_norm = nn.LayerNorm(head_dim) if config.qk_norm else nn.Identity()
        self.k_norm = nn.LayerNorm(head_dim) if config.qk_norm else nn.Identity()
        self.proj = nn.Linear(config.num_heads * head_dim, config.hidden_size)

    def forward(self, tokens: Tensor, sequence: SequenceGroup | None = None) -> Tensor:
        qkv = self.qkv(tokens)
        query, key, value = (
            part.transpose(1, 2) for part in qkv.view(*qkv.shape[:2], 3, self.num_heads, -1).unbind(2)
        )
        if self.has_norms:
            query, key = self.q_norm(query), self.k_norm(key)
        if sequence is None:
            mixed = F.scaled_dot_product_attention(query, key, value)
        else:  # Autocast may have widened the norms' outputs, which would double what travels.
            mixed = sequence.attention(query.to(value.dtype), key.to(value.dtype), value)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(KernelModule):
    _gradient_checkpointing_func: Callable[..., LayerOutput]  # Set by `enable_gradient_checkpointing`.

    def __init__(self, config: DiTConfig, index: int) -> None:
        super().__init__()
        self.gradient_checkpointing = self.is_compiled = False
        self.moe = config.moe
        self.modulation = nn.Linear(config.hidden_size, 6 * config.hidden_size)
        self.attention = Attention(config)
        swiglu = config.use_swiglu and not isinstance(config.moe, ProMoEConfig)  # As it was published.
        dense = MlpShape(config.hidden_size, config.mlp_width, swiglu)
        self.mlp: FeedForward | MoELayer
        if config.moe is not None and (index % 2 == 1 or not config.moe.interleave):
            self.mlp = MoELayer(dense, config.moe)
        else:
            self.mlp = FeedForward(dense)

    def forward(
        self, stream: Tensor, condition: Tensor, is_null: Tensor, context: RoutingContext
    ) -> LayerOutput:
        compute: Callable[..., LayerOutput] = self._compute
        # Previews and a falling capacity change the shapes, and each shape would be compiled anew.
        if self.is_compiled and self.training and (self.moe is None or self.moe.is_settled(context.step)):
            compute, context = partial(_compiled_computation(), self), replace(context, step=None)
        # Recomputing inside the block reuses the weights that ZeRO-3 gathers for its backward pass.
        if self.gradient_checkpointing and self.training:
            return self._gradient_checkpointing_func(compute, stream, condition, is_null, context)
        return compute(stream, condition, is_null, context)

    def _compute(
        self, stream: Tensor, condition: Tensor, is_null: Tensor, context: RoutingContext
    ) -> LayerOutput:
        backend, dtype = self.backend(stream), matmul_dtype(self.modulation.weight)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation_terms(self.modulation, condition, 6)
        stream = backend.add_gated(
            stream, gate, self.attention(backend.modulate(stream, shift, scale, dtype), context.sequence)
        )
        if isinstance(self.mlp, MoELayer):  # Its router wants the tokens unrounded.
            output = self.mlp(backend.modulate(stream, mlp_shift, mlp_scale, stream.dtype), is_null, context)
        else:
            output = LayerOutput(
                self.mlp(backend.modulate(stream, mlp_shift, mlp_scale, dtype)), {}, None, {}
            )
        return LayerOutput(backend.add_gated(stream, mlp_gate, output.tokens), *output[1:])


@cache
def _compiled_computation() -> Callable[..., LayerOutput]:
    """All blocks of one kind share a graph. It leaves out their hooks, in which ZeRO-3 gathers weights."""
    compiled = torch.compile(Block._compute, dynamic=False)
    # Backward runs outside autocast. Traced inside it, the routers' gradients would be rounded.
    return torch._functorch.config.patch(backward_pass_autocast="off")(compiled)


class Head(KernelModule):
    """From tokens back to an image of `out_channels` channels."""

    def __init__(self, config: DiTConfig, out_channels: int) -> None:
        super().__init__()
        self.patch_size, self.grid_size = config.patch_size, config.input_size // config.patch_size
        self.modulation = nn.Linear(config.hidden_size, 2 * config.hidden_size)
        self.linear = nn.Linear(config.hidden_size, config.patch_size**2 * out_channels)

    def forward(self, stream: Tensor, condition: Tensor, sequence: SequenceGroup | None = None) -> Tensor:
        shift, scale = modulation_terms(self.modulation, condition, 2)
        patches = self.linear(
            self.backend(stream).modulate(stream, shift, scale, matmul_dtype(self.linear.weight))
        )
        if sequence is not None:
            patches = sequence.gather(patches)
        grid, patch = self.grid_size, self.patch_size
        patches = patches.view(len(stream), grid, grid, patch, patch, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(len(stream), -1, grid * patch, grid * patch)
