"""The conditional low-rank update, and the hook that adds it to a layer of the base model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A mapper's output by level, each [B, h, w, c_dim]. A global condition is a map of one cell.
# It is a tuple because ZeRO-3's backward hooks do not look for a mapper's outputs in other containers.
Levels = tuple[Tensor | None, ...]


class Holder:
    """Carries each adapter's conditions to its updates, since the base model's layers cannot pass them on."""

    def __init__(self) -> None:
        self.conditions: Mapping[str, Levels] = {}

    @contextmanager
    def holding(self, conditions: Mapping[str, Levels]) -> Iterator[None]:
        before, self.conditions = self.conditions, conditions
        try:
            yield
        finally:
            self.conditions = before


class Update(nn.Module):
    """scale · B((1 + γ(c)) ⊙ A(x) + β(c)), for a linear layer on tokens or for a convolution."""

    def __init__(self, layer: nn.Module, outputs: int, rank: int, c_dim: int, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.A: nn.Conv2d | nn.Linear
        self.B: nn.Conv2d | nn.Linear
        if isinstance(layer, nn.Conv2d):
            geometry = {key: getattr(layer, key) for key in ("kernel_size", "stride", "padding", "dilation")}
            self.A = nn.Conv2d(layer.in_channels, rank, **geometry, bias=False)
            self.B = nn.Conv2d(rank, outputs, 1, bias=False)
        else:
            assert isinstance(layer, nn.Linear)
            self.A = nn.Linear(layer.in_features, rank, bias=False)
            self.B = nn.Linear(rank, outputs, bias=False)
        self.gamma = nn.Linear(c_dim, rank, bias=False)
        self.beta = nn.Linear(c_dim, rank, bias=False)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        low = self.A(x)
        gamma, beta = (
            term.movedim(-1, 1) if isinstance(self.A, nn.Conv2d) else term.flatten(1, 2)
            for term in (self.gamma(condition), self.beta(condition))
        )
        # In bf16, `1 + gamma` would lose a small gamma.
        return self.scale * self.B(torch.addcmul(low + beta, low, gamma))


class AddUpdate:
    """A forward hook. Unlike a wrapper, it keeps the layer's parameter names, bias and other updates."""

    def __init__(self, child: str, holder: Holder, adapter: str, level: int, first_row: int | None) -> None:
        """`first_row` says where the update begins in the output of a fused layer."""
        self.child, self.holder, self.adapter = child, holder, adapter
        self.level, self.first_row = level, first_row

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if self.adapter not in self.holder.conditions:
            return output
        update = getattr(layer, self.child)(inputs[0], self.holder.conditions[self.adapter][self.level])
        if self.first_row is not None:
            update = F.pad(update, (self.first_row, output.shape[-1] - self.first_row - update.shape[-1]))
        return output + update
