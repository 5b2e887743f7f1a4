"""How each family of networks is told what to draw."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moediff.data.source import Shape
from moediff.diffusion.config import SampleConfig
from moediff.diffusion.objective import Condition
from moediff.models.dit_config import DiTConfig
from moediff.moe.context import RoutingContext

Forward = Callable[..., Any]


class Prediction(NamedTuple):
    """A network's output channels and, from one with experts, what `DiTOutput` adds."""

    sample: Tensor
    losses: dict[str, Tensor]
    statistics: dict[str, Tensor]
    metrics: dict[str, Tensor]


class Conditioning(Protocol):
    has_null: bool  # Whether the network can be guided.

    def prompts(self, settings: SampleConfig) -> Sequence[Any]:
        """What numbered samples take turns to show: labels, or texts."""

    def encode(self, prompts: Sequence[Any], shape: Shape, device: torch.device) -> Condition:
        """For one sample of `shape` for each prompt."""

    def null(self, condition: Condition) -> Condition:
        """The same batch, told nothing."""

    def predict(
        self,
        model: Forward,
        x: Tensor,
        t: Tensor,
        condition: Condition,
        routing: RoutingContext | None = None,
    ) -> Prediction: ...


class LabelConditioning:
    def __init__(self, config: DiTConfig) -> None:
        self.config, self.has_null = config, config.null_label is not None

    def prompts(self, settings: SampleConfig) -> Sequence[int]:
        return range(self.config.num_classes)

    def encode(self, prompts: Sequence[int], shape: Shape, device: torch.device) -> Condition:
        return {"label": torch.tensor(prompts, device=device)}

    def null(self, condition: Condition) -> Condition:
        return {"label": torch.full_like(condition["label"], self.config.num_classes)}

    def predict(
        self,
        model: Forward,
        x: Tensor,
        t: Tensor,
        condition: Condition,
        routing: RoutingContext | None = None,
    ) -> Prediction:
        output = model(x, t, condition["label"], routing=routing)
        return Prediction(output.sample, output.losses, output.statistics, output.metrics)


class NoConditioning:
    """A network that is told nothing. Whatever `condition` holds goes to it by name."""

    has_null = False

    def prompts(self, settings: SampleConfig) -> Sequence[int]:
        return range(1)

    def encode(self, prompts: Sequence[int], shape: Shape, device: torch.device) -> Condition:
        return {}

    def null(self, condition: Condition) -> Condition:
        return condition

    def predict(
        self,
        model: Forward,
        x: Tensor,
        t: Tensor,
        condition: Condition,
        routing: RoutingContext | None = None,
    ) -> Prediction:
        return Prediction(model(x, t, **condition).sample, {}, {}, {})
