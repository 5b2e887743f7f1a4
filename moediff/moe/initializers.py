"""Initial values that depend only on the seed and on a tensor's name."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader
from moediff.seeding import random_stream


class Initializer:
    """Makes the flat fp32 values of one tensor, or of one expert in a stack, on the CPU."""

    def __init__(self, seed: int, name: str, shape: torch.Size, *expert: int) -> None:
        self.shape, self._random = shape, random_stream(seed, "weights", name, *expert)

    def constant(self, value: float) -> Tensor:
        return torch.full([self.shape.numel()], value, dtype=torch.float32, device="cpu")

    def normal(self, std: float) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(self.shape.numel(), dtype=np.float32)).mul_(std)

    def uniform(self, bound: float) -> Tensor:
        values = torch.from_numpy(self._random.random(self.shape.numel(), dtype=np.float32))
        return values.sub_(0.5).mul_(2 * bound)

    def xavier(self, fans: int | None = None) -> Tensor:
        """`fans` is the fan-in plus the fan-out. By default they follow from the shape."""
        return self.uniform(math.sqrt(6 / (fans or self.shape[0] + self.shape[1:].numel())))


def seed_from_torch() -> int:
    """Drawn from torch's global generator, so that `torch.manual_seed` decides a new module's weights."""
    return int(torch.randint(2**62, (), device="cpu"))


def parameter_device() -> torch.device:
    """Where a new parameter would lie. Loaders such as diffusers' redirect it to the meta device."""
    return nn.ParameterList([torch.empty(0)])[0].device


def materialize(module: nn.Module, read: RangeReader, device: torch.device, prefix: str = "") -> None:
    """Move `module` from the meta device to `device`, with the state that `read` gives."""
    # `to_empty` would also wipe the buffers that are not part of the state.
    module._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each.to(device))
    for name, tensor in module.state_dict(prefix=prefix).items():
        tensor.copy_(read(name, 0, tensor.numel()).view(tensor.shape))
