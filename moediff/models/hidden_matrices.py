"""The weights that are matrices of a model's hidden layers, which Muon trains."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from moediff.models.matmul_weights import matmul_weights
from moediff.moe.experts import Experts


class MatrixShape(NamedTuple):
    """A weight is one or more matrices of this shape, one after another in memory."""

    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


def hidden_matrices(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[str, MatrixShape]:
    """The trained weights of the linear layers, convolutions and experts in `blocks`, but not of routers.

    Each expert is a matrix of its own, and so is each factor of its LoRA. A module whose weights hold several
    layers, one below the other, has `fused_weights`: a map from such a weight's name to their number.
    """
    in_blocks = {weight for block in blocks for weight in matmul_weights(block)}
    experts = [module for block in blocks for module in block.modules() if isinstance(module, Experts)]
    stacks = {weight for module in experts for weight in module.parameters() if weight.dim() == 3}
    parts = {
        f"{path}.{name}".removeprefix("."): count
        for path, module in model.named_modules()
        for name, count in getattr(module, "fused_weights", {}).items()
    }
    shapes = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad and (weight in stacks or (weight in in_blocks and name.endswith("weight"))):
            shape = weight.shape[1:] if weight in stacks else weight.shape
            shapes[name] = MatrixShape(shape[0] // parts.get(name, 1), shape[1:].numel())
    return shapes
