"""The transformer block and the output head, both conditioned through adaLN-Zero."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moediff.config.dotted import is_dotted
from moediff.distributed.sequence import SequenceGroup
from moediff.errors import UserError
from moediff.kernels.backend import NORM_EPSILON, Backend
from moediff.kernels.selection import KernelModule
from moediff.kernels.weights import MlpShape, matmul_dtype
from moediff.models.diffusers_parts import ACTIVATIONS, PlainMlp, PlainNorm
from moediff.models.dit_config import DiTConfig
from moediff.moe.context import RoutingContext
from moediff.moe.experts import FeedForward
from moediff.moe.layer import LayerOutput, MoELayer
from moediff.moe.routers.building import router_class
from moediff.moe.shapes import shape_of_kind
from moediff.moe.user_modules import build_user_module, parameter_dtype

Grid = tuple[int, int]  # The rows and the columns of a sample's patches.
# Each bucket needs a graph for each kind of block. Beyond its own limit of 8, torch would stop compiling.
MAX_GRAPHS = 256


def modulation_terms(linear: nn.Linear, condition: Tensor, count: int) -> tuple[Tensor, ...]:
    """`count` tensors [B, D] in the condition's dtype: in bf16, `1 + scale` would lose a small scale."""
    terms = linear(F.silu(condition).to(matmul_dtype(linear.weight)))
    terms = terms.view(terms.shape[0], count, -1).transpose(0, 1)
    return terms.to(condition.dtype, memory_format=torch.contiguous_format, copy=True).unbind()


class RmsNorm(nn.Module):
    """The gain of an RMSNorm (Zhang and Sennrich), which a backend applies together with adaLN."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(
        self, backend: Backend, stream: Tensor, shift: Tensor, scale: Tensor, dtype: torch.dtype
    ) -> Tensor:
        return backend.modulate(stream, shift, scale, dtype, self.weight)


def modulate(
    backend: Backend, norm: nn.Module | None, stream: Tensor, shift: Tensor, scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """Normalise `stream`, and apply adaLN's shift and scale. Without a `norm`, it is a fused layer norm."""
    if norm is None:
        return backend.modulate(stream, shift, scale, dtype)
    if isinstance(norm, RmsNorm):
        return norm(backend, stream, shift, scale, dtype)
    own_dtype = stream.dtype if isinstance(norm, PlainNorm) else parameter_dtype(norm, stream.dtype)
    normalised = _checked(norm, norm(stream.to(own_dtype)), stream)
    return shift.unsqueeze(1).addcmul(normalised.to(stream.dtype), scale.unsqueeze(1) + 1).to(dtype)


def _checked(module: nn.Module, output: object, stream: Tensor) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != stream.shape:
        found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise UserError(
            f"{type(module).__name__} must return one tensor of its input's shape {list(stream.shape)}, "
            f"but returned {found}."
        )
    return output


def _own_part(config: DiTConfig, part: str, **arguments: int) -> nn.Module:
    path, key = getattr(config, part), f"{part}_settings"
    return build_user_module(
        f"model.{part}", path, nn.Module, f"model.{key}", getattr(config, key), **arguments
    )


def _norm(config: DiTConfig) -> nn.Module | None:
    if is_dotted(config.norm):
        return _own_part(config, "norm", hidden_size=config.hidden_size)
    return RmsNorm(config.hidden_size) if config.norm == "rms_norm" else None


def _mlp_norm(config: DiTConfig) -> nn.Module | None:
    theirs = config.diffusers
    if theirs and (theirs.norm_eps != NORM_EPSILON or theirs.norm_elementwise_affine):
        return PlainNorm(config.hidden_size, theirs.norm_eps, theirs.norm_elementwise_affine)
    return _norm(config)


def _attention(config: DiTConfig) -> nn.Module:
    sizes = {"hidden_size": config.hidden_size, "num_heads": config.num_heads, "head_dim": config.head_width}
    if is_dotted(config.attention):
        return _own_part(config, "attention", **sizes)
    return Attention(**sizes, qk_norm=config.qk_norm)


@dataclass(frozen=True)
class TokenGrid:
    """Where the tokens that an attention module gets lie in the image. They come row by row."""

    rows: int
    columns: int
    _device: torch.device
    _sequence: SequenceGroup | None
    _angles: Tensor | None = None  # RoPE's, for this rank's tokens.

    @property
    def positions(self) -> Tensor:
        """int64 [T, 2]: the row and the column of each of this rank's tokens."""
        index = torch.arange(self.rows * self.columns, device=self._device)
        if self._sequence is not None:
            index = self._sequence.split(index, dim=0)
        return torch.stack([index // self.columns, index % self.columns], dim=1)


class Attention(KernelModule):
    """A user's attention has the same methods, and the same arguments but for `qk_norm`."""

    def __init__(self, hidden_size: int, num_heads: int, head_dim: int, qk_norm: bool | str) -> None:
        super().__init__()
        self.num_heads, self.qk_norm = num_heads, qk_norm
        self.sequence: SequenceGroup | None = None
        self.qkv = nn.Linear(hidden_size, 3 * num_heads * head_dim)
        self.fused_weights = {"qkv.weight": 3}
        norm: Any = RmsNorm if qk_norm == "rms" else nn.LayerNorm if qk_norm else nn.Identity
        self.q_norm, self.k_norm = norm(head_dim), norm(head_dim)
        self.proj = nn.Linear(num_heads * head_dim, hidden_size)

    def configure_sequence_parallel(self, group: SequenceGroup) -> None:
        self.sequence = group

    def forward(self, tokens: Tensor, grid: TokenGrid) -> Tensor:
        qkv = self.qkv(tokens)
        query, key, value = self._heads(qkv.view(*qkv.shape[:2], 3, self.num_heads, -1), grid._angles)
        if self.sequence is None:
            mixed = F.scaled_dot_product_attention(query, key, value)
        else:  # Autocast may have widened the norms' outputs, which would double the traffic.
            mixed = self.sequence.attention(query.to(value.dtype), key.to(value.dtype), value)
        return self.proj(mixed.transpose(1, 2).flatten(2))

    def _heads(self, qkv: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """From [B, T, 3, heads, d] to the query, the key and the value [B, heads, T, d]."""
        if self.qk_norm == "rms":
            return self.backend(qkv).rotate(qkv, self.q_norm.weight, self.k_norm.weight, angles)
        if angles is not None and not self.qk_norm:
            return self.backend(qkv).rotate(qkv, None, None, angles)
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        if self.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        if angles is None:
            return query, key, value
        normed = torch.stack([part.transpose(1, 2).to(qkv.dtype) for part in (query, key, value)], dim=2)
        return self.backend(qkv).rotate(normed, None, None, angles)


class Block(KernelModule):
    _gradient_checkpointing_func: Callable[..., LayerOutput]  # Set by `enable_gradient_checkpointing`.

    def __init__(self, config: DiTConfig, index: int) -> None:
        super().__init__()
        self.gradient_checkpointing = self.is_compiled = False
        self.moe, self.own_grid = config.moe, config.grid
        self.modulation = nn.Linear(config.hidden_size, 6 * config.hidden_size)
        self.fused_weights = {"modulation.weight": 6}
        self.attention_norm, self.mlp_norm = _norm(config), _mlp_norm(config)
        self.attention = _attention(config)
        swiglu = config.use_swiglu and (config.moe is None or router_class(config.moe).allows_swiglu)
        self.mlp: FeedForward | MoELayer | PlainMlp
        if config.moe is not None and config.moe.replaces_mlp(index):
            self.mlp = MoELayer(
                config.hidden_size, config.mlp_width, swiglu=swiglu, mlp=config.mlp, config=config.moe
            )
            self.mlp.block_index = index
        elif config.diffusers and config.diffusers.activation_fn in ACTIVATIONS:
            self.mlp = PlainMlp(config.hidden_size, config.mlp_width, config.diffusers.activation_fn)
        else:
            self.mlp = FeedForward(
                shape_of_kind(MlpShape(config.hidden_size, config.mlp_width, swiglu), config.mlp)
            )

    def forward(
        self,
        stream: Tensor,
        condition: Tensor,
        is_null: Tensor,
        context: RoutingContext,
        grid: Grid | None = None,
        angles: Tensor | None = None,
    ) -> LayerOutput:
        """Without a `grid`, the sample has the model's own size. `angles` are RoPE's, for these tokens."""
        compute: Callable[..., LayerOutput] = self._compute
        # Previews and a falling capacity change the shapes, and each shape would be compiled anew.
        if self.is_compiled and self.training and (self.moe is None or self.moe.is_settled(context.step)):
            compute, context = partial(_compiled_computation(), self), replace(context, step=None)
        inputs = stream, condition, is_null, context, grid or self.own_grid, angles
        # Recomputing inside the block reuses the weights that ZeRO-3 gathers for its backward pass.
        if self.gradient_checkpointing and self.training:
            return self._gradient_checkpointing_func(compute, *inputs)
        return compute(*inputs)

    def _compute(
        self,
        stream: Tensor,
        condition: Tensor,
        is_null: Tensor,
        context: RoutingContext,
        shape: Grid,
        angles: Tensor | None,
    ) -> LayerOutput:
        backend, dtype = self.backend(stream), matmul_dtype(self.modulation.weight)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation_terms(self.modulation, condition, 6)
        grid = TokenGrid(*shape, stream.device, context.sequence, angles)
        tokens = modulate(backend, self.attention_norm, stream, shift, scale, dtype)
        mixed = _checked(self.attention, self.attention(tokens, grid), stream)
        stream = backend.add_gated(stream, gate, mixed)
        if isinstance(self.mlp, MoELayer):  # Its router needs the tokens in full precision.
            tokens = modulate(backend, self.mlp_norm, stream, mlp_shift, mlp_scale, stream.dtype)
            output = self.mlp(tokens, is_null, context)
        else:
            tokens = modulate(backend, self.mlp_norm, stream, mlp_shift, mlp_scale, dtype)
            output = LayerOutput(self.mlp(tokens), {}, None, {})
        return LayerOutput(backend.add_gated(stream, mlp_gate, output.tokens), *output[1:])


@cache
def _compiled_computation() -> Callable[..., LayerOutput]:
    """All blocks of one kind share a graph. It leaves out their hooks, in which ZeRO-3 gathers weights."""
    compiled = torch.compile(Block._compute, dynamic=False)
    compiled = torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS)(compiled)
    # Backward runs outside autocast. Traced inside it, the routers' gradients would be rounded.
    return torch._functorch.config.patch(backward_pass_autocast="off")(compiled)


class Head(KernelModule):
    """From tokens back to an image of `out_channels` channels."""

    def __init__(self, config: DiTConfig, out_channels: int) -> None:
        super().__init__()
        self.patch_size, self.own_grid = config.patch_size, config.grid
        self.modulation = nn.Linear(config.hidden_size, 2 * config.hidden_size)
        self.norm = _norm(config)
        self.linear = nn.Linear(config.hidden_size, config.patch_size**2 * out_channels)

    def forward(
        self,
        stream: Tensor,
        condition: Tensor,
        sequence: SequenceGroup | None = None,
        grid: Grid | None = None,
    ) -> Tensor:
        shift, scale = modulation_terms(self.modulation, condition, 2)
        dtype = matmul_dtype(self.linear.weight)
        patches = self.linear(modulate(self.backend(stream), self.norm, stream, shift, scale, dtype))
        if sequence is not None:
            patches = sequence.gather(patches)
        (rows, columns), patch = grid or self.own_grid, self.patch_size
        patches = patches.view(len(stream), rows, columns, patch, patch, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(len(stream), -1, rows * patch, columns * patch)
