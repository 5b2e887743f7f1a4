"""Which frozen weights `base.dtype=bf16` holds in 16 bits."""

from torch import Tensor, nn

from moediff.engine.zero.deepspeed_config import LOW_PRECISION_MODULES
from moediff.moe.routers.base import Router


def frozen_matmul_weights(model: nn.Module) -> set[Tensor]:
    """The frozen parameters that autocast would round before every use, so that bf16 loses nothing.

    Routers compute outside autocast, and so are left out.
    """
    rounded: set[Tensor] = set()
    precise: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, Router):
            precise.update(module.parameters())
        (rounded if type(module) in LOW_PRECISION_MODULES else precise).update(module.parameters(False))
    return {weight for weight in rounded - precise if not weight.requires_grad}
