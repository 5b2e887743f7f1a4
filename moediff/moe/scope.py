"""How the engine hands a model's MoE layers their routing context, and collects what they report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from moediff.moe.context import RoutingContext


@dataclass
class RoutingReport:
    """What the MoE layers reported in one forward pass of training."""

    losses: dict[str, Tensor] = field(default_factory=dict)  # Those that the model's output does not hold.
    statistics: dict[str, Tensor] = field(default_factory=dict)  # By the router's name in the model.
    metrics: dict[str, Tensor] = field(default_factory=dict)


class RoutingScope:
    """Made once for a model, before DeepSpeed takes it over.

    A module with `takes_routing = True` passes the context to its own layers. It gets it as the argument
    `routing`, and returns `losses`, `statistics` and `metrics` in its output.
    """

    def __init__(self, model: nn.Module) -> None:
        self._context: RoutingContext | None = None
        self._report = RoutingReport()
        for name, module in model.named_modules():
            if getattr(module, "takes_routing", False):
                module.register_forward_pre_hook(self._pass_context, with_kwargs=True)
                if any(parameter.requires_grad for parameter in module.parameters()):
                    module.register_forward_hook(partial(self._collect, f"{name}." if name else ""))

    @contextmanager
    def __call__(self, context: RoutingContext) -> Iterator[RoutingReport]:
        """Inside, calls of the model use `context`. Outside, a whole batch is one routing group."""
        self._context, self._report = context, RoutingReport()
        try:
            yield self._report
        finally:
            self._context, self._report = None, RoutingReport()

    def _pass_context(self, _module: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        return arguments, {"routing": self._context} | options

    def _collect(self, prefix: str, _module: nn.Module, _arguments: Any, output: Any) -> None:
        if self._context is not None:
            self._report.statistics |= {prefix + name: each for name, each in output.statistics.items()}
            self._report.metrics |= output.metrics
