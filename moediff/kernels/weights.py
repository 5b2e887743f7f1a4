"""The weights of an MLP and of its adapters, its activation, and the dtype of its matmuls."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class MlpShape(NamedTuple):
    hidden_size: int
    width: int
    swiglu: bool
    bias: bool | None = None  # By default, both layers have biases with GELU, and neither with SwiGLU.

    @property
    def has_bias(self) -> bool:
        return not self.swiglu if self.bias is None else self.bias

    @property
    def up_width(self) -> int:
        return 2 * self.width if self.swiglu else self.width

    @property
    def fans(self) -> int:
        """Fan-in plus fan-out, for Xavier initialisation. SwiGLU's `up` counts as two matrices."""
        return self.hidden_size + self.width


class Weights(NamedTuple):
    """One MLP, or with a leading axis E a stack of them.

    With H = W the activation is GELU. With H = 2W it is SwiGLU, and the gate half comes first.
    """

    up: Tensor  # [H, D]
    up_bias: Tensor | None  # [H]
    down: Tensor  # [D, W]
    down_bias: Tensor | None  # [D]

    @property
    def swiglu(self) -> bool:
        return self.up.shape[-2] != self.down.shape[-1]

    def to(self, dtype: torch.dtype) -> "Weights":
        if all(tensor is None or tensor.dtype == dtype for tensor in self):
            return self
        return Weights._make(None if tensor is None else tensor.to(dtype) for tensor in self)

    def unstacked(self) -> "Weights":
        """The only MLP of a stack of one. Weights that are not stacked are returned as they are."""
        if self.up.dim() == 2:
            return self
        return Weights._make(None if tensor is None else tensor.squeeze(0) for tensor in self)

    def by_expert(self) -> list["Weights"]:
        """Each expert's view of a stack. With `unbind`, autograd joins their gradients in one pass, not E."""
        parts = ([None] * len(self.up) if tensor is None else tensor.unbind() for tensor in self)
        return [Weights._make(own) for own in zip(*parts, strict=True)]


class LowRank(NamedTuple):
    """The adapters of a stack of matrices W [E, out, in], which stand for gain ⊙ (W + scale·BA)."""

    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]
    gain: Tensor | None  # [E, out], under DoRA.
    scale: float


class Adapters(NamedTuple):
    up: LowRank | None = None
    down: LowRank | None = None

    def flat(self) -> tuple[list[Tensor | None], list[float]]:
        """The six tensors and the two scales, since an operator takes only lists of one type."""
        tensors = [tensor for each in self for tensor in (each[:3] if each else [None] * 3)]
        return tensors, [each.scale if each else 0.0 for each in self]

    @classmethod
    def of_flat(cls, tensors: Sequence[Tensor | None], scales: Sequence[float]) -> "Adapters":
        return cls._make(
            None if a is None or b is None else LowRank(a, b, gain, scale)
            for (a, b, gain), scale in zip((tensors[:3], tensors[3:]), scales, strict=True)
        )


def activation(pre_activation: Tensor, swiglu: bool) -> Tensor:
    if swiglu:
        gate, value = pre_activation.chunk(2, dim=-1)
        return F.silu(gate) * value
    return F.gelu(pre_activation, approximate="tanh")


def matmul_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply by `weight`. Autocast does not reach custom ops."""
    device = weight.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype
