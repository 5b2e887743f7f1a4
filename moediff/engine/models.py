"""The models of a run, as a recipe calls them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from moediff.families.base.conditioning import Forward
from moediff.moe.context import RoutingContext
from moediff.moe.scope import RoutingReport, RoutingScope


@dataclass(frozen=True)
class Models:
    """A run's models. They are sharded, so all ranks must call each of them the same number of times."""

    trained: Forward
    module: nn.Module  # The module behind `trained`. Outside a call, its weights may be empty.
    frozen: Mapping[str, Forward] = field(default_factory=dict)  # Those of `TrainingJob.frozen_models`.
    average: Forward | None = None  # The EMA weights in eval mode, if `TrainingJob.calls_average`.
    companions: Sequence[nn.Module] = ()  # The modules behind `frozen` and `average`.

    @property
    def handle(self) -> "ModelHandle":
        return ModelHandle(self)

    @staticmethod
    def behind(handle: Any) -> "Models":
        """All the models, for a recipe that needs more than the one in training."""
        return handle._ModelHandle__models

    @contextmanager
    def routed(self, context: RoutingContext) -> Iterator[RoutingReport]:
        """Make all the models' MoE layers use `context`. The report covers only the model in training."""
        with ExitStack() as scopes:
            for module in self.companions:
                scopes.enter_context(routing_scope(module)(context))
            yield scopes.enter_context(routing_scope(self.module)(context))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, and no gradients."""
        modes = {module: module.training for module in self.module.modules()}  # Frozen parts may differ.
        self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, was_training in modes.items():
                module.training = was_training


class ModelHandle:
    """The `model` that a recipe gets: calls go through DeepSpeed, and attributes are the module's own."""

    def __init__(self, models: Models) -> None:
        self.__models = models

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__models.trained(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__models.module, name)


def routing_scope(module: nn.Module) -> RoutingScope:
    """The model's one routing scope. The first call must come before DeepSpeed takes the model over."""
    if "_routing_scope" not in vars(module):
        vars(module)["_routing_scope"] = RoutingScope(module)
    return vars(module)["_routing_scope"]
