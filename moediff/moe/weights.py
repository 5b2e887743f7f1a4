"""The initial weights of an MoE layer, as a function of the seed, the tensor's name and the expert's index.

A rank can therefore make any range of any tensor by itself, and every layout starts from the same model.
"""

import math
from typing import Any

import torch
from torch import Tensor

from moediff.moe.initializers import Initializer
from moediff.moe.user_modules import UserWeights


class LayerWeights:
    """Reads ranges of the initial state of the `MoELayer` called `name`, which must have all its experts."""

    def __init__(self, layer: Any, name: str, seed: int) -> None:
        self.layer, self.name, self.seed = layer, name, seed
        self.shapes = {key: tensor.shape for key, tensor in layer.state_dict(prefix=f"{name}.").items()}
        self._users = UserWeights(layer, seed, name)

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor, on the CPU."""
        if name in self._users:
            return self._users(name, start, stop)
        part, _, key = name.removeprefix(f"{self.name}.").partition(".")
        module, whole = getattr(self.layer, part), Initializer(self.seed, name, self.shapes[name])
        if part == "router":
            return module.initial_tensor(key, whole)[start:stop]
        if key.endswith("bias"):
            return torch.zeros(stop - start, dtype=torch.float32, device="cpu")
        if part == "shared":
            return whole.xavier(module.shape.fans)[start:stop]

        shape, std = whole.shape[1:], self.layer.config.expert_init_std
        first, last = start // shape.numel(), math.ceil(stop / shape.numel())
        experts = [Initializer(self.seed, name, shape, expert) for expert in range(first, last)]
        values = [each.xavier(module.shape.fans) if std is None else each.normal(std) for each in experts]
        return torch.cat(values)[start - first * shape.numel() : stop - first * shape.numel()]
