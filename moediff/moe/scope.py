"""How the engine hands a model's MoE layers their routing context, and collects what they report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moediff.errors import UserError
from moediff.moe.context import RoutingContext
from moediff.moe.layer import LayerOutput, MoELayer, moe_layers


@dataclass
class RoutingReport:
    """What the MoE layers reported in one forward pass of training."""

    losses: dict[str, Tensor] = field(default_factory=dict)  # Those that the model's output does not hold.
    statistics: dict[str, Tensor] = field(default_factory=dict)  # By the router's name in the model.
    metrics: dict[str, Tensor] = field(default_factory=dict)


class RoutingScope:
    """Made once for a model, before DeepSpeed takes it over.

    A module with `takes_routing = True` passes the context to its own layers. It gets it as the argument
    `routing`, and returns `losses`, `statistics` and `metrics` in its output. Every other `MoELayer` is a
    bare one: it asks the scope for the context, and reports to it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._context: RoutingContext | None = None
        self._report = RoutingReport()
        self._listeners: list[_Listener] = []
        for name, module in model.named_modules():
            if getattr(module, "takes_routing", False):
                module.register_forward_pre_hook(self._pass_context, with_kwargs=True)
                if any(parameter.requires_grad for parameter in module.parameters()):
                    module.register_forward_hook(partial(self._collect, f"{name}." if name else ""))
        for number, (name, layer) in enumerate(bare_layers(model).items(), _first_free_number(model)):
            layer.listener = listener = _Listener(layer, f"{name}.router" if name else "router", number)
            self._listeners.append(listener)

    @contextmanager
    def __call__(self, context: RoutingContext) -> Iterator[RoutingReport]:
        """Inside, calls of the model use `context`. Outside, a whole batch is one routing group."""
        self._context, self._report = context, RoutingReport()
        for listener in self._listeners:
            listener.enter(context, self._report)
        try:
            yield self._report
        finally:
            self._context, self._report = None, RoutingReport()
            for listener in self._listeners:
                listener.leave()

    def _pass_context(self, _module: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        return arguments, {"routing": self._context} | options

    def _collect(self, prefix: str, _module: nn.Module, _arguments: Any, output: Any) -> None:
        if self._context is not None:
            self._report.statistics |= {prefix + name: each for name, each in output.statistics.items()}
            self._report.metrics |= output.metrics


class _Listener:
    """Serves one bare layer. Activation checkpointing calls the layer again after the scope was left."""

    def __init__(self, layer: MoELayer, router_name: str, number: int) -> None:
        self.router_name = router_name
        self.number = number if layer.block_index is None else layer.block_index
        self.is_trained = any(parameter.requires_grad for parameter in layer.parameters())
        self._latest_context = RoutingContext()
        self._report: RoutingReport | None = None  # None outside the scope.
        self._calls = 0  # With gradients, since the scope was last entered.

    def enter(self, context: RoutingContext, report: RoutingReport) -> None:
        self._latest_context, self._report, self._calls = context, report, 0

    def leave(self) -> None:
        self._report = None

    def context(self) -> RoutingContext:
        return self._latest_context if self._report is not None or _in_backward() else RoutingContext()

    def report(self, output: LayerOutput) -> None:
        """If a layer is called several times, its losses add up, and the rest is averaged."""
        if not self.is_trained or not output.metrics:  # It has no metrics in eval mode.
            return
        if _in_backward():
            if not self._calls:
                raise UserError(
                    "An MoELayer ran without gradients and was then recomputed, so its router's losses and "
                    "statistics would be lost.\nCall torch's checkpoint() with use_reentrant=False."
                )
        elif (report := self._report) is not None and torch.is_grad_enabled():
            self._calls += 1
            for name, loss in output.losses.items():
                report.losses[name] = report.losses[name] + loss if name in report.losses else loss
            for name, values in output.metrics.items():
                self._average(report.metrics, f"{name}/{self.number}", values)
            if output.statistic is not None:
                self._average(report.statistics, self.router_name, output.statistic)

    def _average(self, means: dict[str, Tensor], name: str, values: Tensor) -> None:
        values = values.detach().float()
        means[name] = means[name].lerp(values, 1 / self._calls) if name in means else values


def bare_layers(model: nn.Module) -> dict[str, MoELayer]:
    """The MoE layers that lie outside every module with `takes_routing`, by name."""
    served = {layer for module in _routing_modules(model) for layer in moe_layers(module)}
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, MoELayer) and module not in served
    }


def _routing_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "takes_routing", False)]


def _first_free_number(model: nn.Module) -> int:
    """Modules with `takes_routing` number their metrics by block, so bare layers' numbers follow those."""
    return max(
        (len(getattr(each, "blocks", ())) for each in _routing_modules(model) if moe_layers(each)), default=0
    )


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
