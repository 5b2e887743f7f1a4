"""The layers in which diffusers' DiT can differ from the original. `model.diffusers` chooses them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moediff.kernels.weights import MlpShape, matmul_dtype
from moediff.models.embeddings import TimestepEmbedding

# By diffusers' names. Its default, `gelu-approximate`, is the original's, which the backends compute.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "geglu": F.gelu,
    "geglu-approximate": lambda x: x * torch.sigmoid(1.702 * x),
    "swiglu": F.silu,
    "linear-silu": F.silu,
}
GATED = ("geglu", "swiglu")  # Despite its name, `geglu-approximate` has no gate.


class PlainMlp(nn.Module):
    """An MLP with an activation that the backends lack. If it is gated, the gate is the second half."""

    def __init__(self, hidden_size: int, width: int, activation: str) -> None:
        super().__init__()
        self.activation, self.shape = activation, MlpShape(hidden_size, width, activation in GATED)
        self.up, self.down = nn.Linear(hidden_size, self.shape.up_width), nn.Linear(width, hidden_size)
        self.fused_weights = {"up.weight": self.shape.up_width // width}

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, activate = self.up(tokens.to(matmul_dtype(self.up.weight))), ACTIVATIONS[self.activation]
        if self.activation not in GATED:
            return self.down(activate(hidden))
        value, gate = hidden.chunk(2, dim=-1)
        return self.down(value * activate(gate))


class PlainNorm(nn.LayerNorm):
    """A layer norm with weights or an epsilon that the backends lack. It computes in its input's dtype."""

    def forward(self, stream: Tensor) -> Tensor:
        weight, bias = (None if each is None else each.to(stream.dtype) for each in (self.weight, self.bias))
        return F.layer_norm(stream, self.normalized_shape, weight, bias, self.eps)


class BlockEmbedding(nn.Module):
    """One block's own embeddings of the timestep and the label."""

    def __init__(self, hidden_size: int, labels: int) -> None:
        super().__init__()
        self.timestep_embedding = TimestepEmbedding(hidden_size, frequency_shift=1)
        self.label_embedding = nn.Embedding(labels, hidden_size)

    def forward(self, t: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
        return self.timestep_embedding(t).to(dtype) + self.label_embedding(y)
