"""Initial weights as a function of the seed, the tensor's name and the expert's index.

A rank can so make any range of any tensor by itself, and every layout starts from the same model.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from moediff.models.dit_config import DiTConfig
from moediff.models.embeddings import position_table
from moediff.moe.config import ProMoEConfig, TokenChoiceConfig
from moediff.moe.experts import Experts, FeedForward
from moediff.seeding import random_stream

ZEROED = ("bias", "modulation.weight", "head.linear.weight", "threshold")
STACKED = ("up_weight", "down_weight")


class InitialWeights:
    """The initial state of `model`, which has all its experts and may lie on the meta device."""

    def __init__(self, model: nn.Module, config: DiTConfig, seed: int) -> None:
        self.config, self.seed = config, seed
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.mlps = {
            f"{name}.{key}": module.shape
            for name, module in model.named_modules()
            if isinstance(module, Experts | FeedForward)
            for key in module.state_dict()
        }

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor, in fp32 on the CPU."""
        config, shape = self.config, self.shapes[name]
        if name == "position_table":
            return position_table(config.input_size // config.patch_size, config.hidden_size).flatten()[
                start:stop
            ]
        if name.endswith("_norm.weight"):
            return torch.ones(stop - start, dtype=torch.float32, device="cpu")
        if name.endswith(ZEROED):
            return torch.zeros(stop - start, dtype=torch.float32, device="cpu")
        if not name.endswith(STACKED):
            return self._draw(name, shape)[start:stop]
        size = shape[1:].numel()
        first = start // size
        experts = [self._draw(name, shape[1:], expert) for expert in range(first, math.ceil(stop / size))]
        return torch.cat(experts)[start - first * size : stop - first * size]

    def _draw(self, name: str, shape: torch.Size, *expert: int) -> Tensor:
        random = random_stream(self.seed, "weights", name, *expert)
        moe = self.config.moe

        def normal(std: float) -> Tensor:
            return torch.from_numpy(random.standard_normal(shape.numel(), dtype=np.float32)).mul_(std)

        def uniform(bound: float) -> Tensor:
            return torch.from_numpy(random.random(shape.numel(), dtype=np.float32)).sub_(0.5).mul_(2 * bound)

        if name.startswith(("label_embedding.", "timestep_embedding.")):
            return normal(0.02)
        if name.endswith("router.weight"):
            if isinstance(moe, TokenChoiceConfig):
                return uniform(self.config.hidden_size**-0.5)
            return normal(0.02 if isinstance(moe, ProMoEConfig) else 0.006)
        if expert and moe is not None and moe.expert_init_std is not None:
            return normal(moe.expert_init_std)
        # Xavier. SwiGLU's `up` holds two matrices, each with the fans of one.
        mlp = self.mlps.get(name)
        fans = mlp.hidden_size + mlp.width if mlp else shape[0] + shape[1:].numel()
        return uniform(math.sqrt(6 / fans))
