"""Which weights can be held in 16 bits at no loss, for `base.dtype=bf16` and `sample --precision bf16`."""

from torch import Tensor, nn

from moediff.moe.experts import Experts
from moediff.moe.routers.base import Router

# Under autocast, these classes' weights and gradients travel in 16 bits. The routers' stay in fp32.
LOW_PRECISION_MODULES = (nn.Linear, nn.Conv2d, Experts)


def matmul_weights(model: nn.Module) -> set[Tensor]:
    """The parameters that autocast would round before every use, so that bf16 loses nothing.

    Routers compute outside autocast, and so are left out.
    """
    rounded: set[Tensor] = set()
    precise: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, Router):
            precise.update(module.parameters())
        (rounded if type(module) in LOW_PRECISION_MODULES else precise).update(module.parameters(False))
    return rounded - precise


def frozen_matmul_weights(model: nn.Module) -> set[Tensor]:
    return {weight for weight in matmul_weights(model) if not weight.requires_grad}
