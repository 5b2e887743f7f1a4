"""Our own MoE models inside a user's recipe, which calls them like any other module."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from moediff.engine.recipe import BatchResult
from moediff.models.dit import DiT, DiTOutput
from moediff.moe.context import RoutingContext


def our_models(model: nn.Module) -> dict[str, DiT]:
    return {name: module for name, module in model.named_modules() if isinstance(module, DiT)}


@contextmanager
def routed(models: dict[str, DiT], routing: RoutingContext) -> Iterator[BatchResult]:
    """Tell them their routing groups, and collect what their routers report."""
    reported = BatchResult({}, {}, {})

    def tell(_model: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, {"routing": routing} | options

    def collect(prefix: str, model: DiT, _arguments: Any, output: DiTOutput) -> None:
        if any(parameter.requires_grad for parameter in model.blocks.parameters()):
            reported.router_statistics.update({prefix + key: one for key, one in output.statistics.items()})
            reported.metrics.update(output.metrics)

    with ExitStack() as hooks:
        for name, model in models.items():
            hooks.enter_context(model.register_forward_pre_hook(tell, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(partial(collect, f"{name}." if name else "")))
        yield reported
