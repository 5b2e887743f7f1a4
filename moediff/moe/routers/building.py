"""From `model.moe.router` to a router."""

import torch.nn.functional as F
from torch import Tensor, nn

from moediff.config.dotted import import_class
from moediff.errors import UserError
from moediff.moe.config import ROUTER_KEY, SETTINGS_KEY, BaseMoEConfig, OwnRouterConfig
from moediff.moe.routers.base import Router
from moediff.moe.user_modules import build_user_module


class Float32Linear(nn.Linear):
    """Computes in fp32. Unlike those of `nn.Linear`, its weights are not sent between ranks in 16 bits."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.float(), None if self.bias is None else self.bias.float())


def router_class(config: BaseMoEConfig) -> type[Router]:
    return import_class(ROUTER_KEY, config.class_path, Router)


def build_router(hidden_size: int, config: BaseMoEConfig) -> Router:
    """Call this on the meta device. `LayerWeights` gives the initial weights."""
    found = router_class(config)
    if found.route is Router.route or found.forward is not Router.forward:
        raise UserError(
            f"{ROUTER_KEY}: {found.__name__} must implement route(self, tokens, routed, context), "
            "and leave forward() as it is."
        )
    if config.normalize_gates and config.experts_per_token == 1 and not found.experts_choose:
        raise UserError(
            "With one expert per token, normalize_gates makes every gate 1, so the router cannot learn.\n"
            "Set model.moe.experts_per_token to 2 or more, or model.moe.normalize_gates=false."
        )
    if isinstance(config, OwnRouterConfig):
        arguments = {"hidden_size": hidden_size, "config": config}
        router = build_user_module(
            ROUTER_KEY, config.router, Router, SETTINGS_KEY, config.settings, **arguments
        )
    else:
        router = found(hidden_size, config)
    for module in router.modules():
        if type(module) is nn.Linear:
            module.__class__ = Float32Linear
    return router
