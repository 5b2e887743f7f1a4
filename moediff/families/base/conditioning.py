"""How a network is conditioned on a label, or on nothing. Captions are in `text_conditioning`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moediff.data.shapes import Shape
from moediff.diffusion.config import SampleConfig
from moediff.diffusion.objective import Condition

Forward = Callable[..., Any]


class Prediction(NamedTuple):
    sample: Tensor  # All of the network's output channels.
    losses: dict[str, Tensor]  # Those of its routers, and any extra losses.

    @classmethod
    def of(cls, output: Any) -> "Prediction":
        """From a tensor, or from an output with `sample` as diffusers' models return it."""
        if isinstance(output, Tensor):
            return cls(output, {})
        return cls(output.sample, getattr(output, "losses", {}))


class Conditioning(Protocol):
    has_null: bool  # Whether there is an unconditional input, as classifier-free guidance needs.

    def prompts(self, settings: SampleConfig) -> Sequence[Any]:
        """The labels or texts that numbered samples cycle through."""

    def encode(self, prompts: Sequence[Any], shape: Shape, device: torch.device) -> Condition:
        """The condition of a batch with one sample of `shape` for each prompt."""

    def null(self, condition: Condition) -> Condition:
        """The unconditional version of this batch, for classifier-free guidance."""

    def predict(self, model: Forward, x: Tensor, t: Tensor, condition: Condition) -> Prediction: ...


class LabelConditioning:
    def __init__(self, num_classes: int, has_null: bool) -> None:
        self.num_classes, self.has_null = num_classes, has_null

    def prompts(self, settings: SampleConfig) -> Sequence[int]:
        return range(self.num_classes)

    def encode(self, prompts: Sequence[int], shape: Shape, device: torch.device) -> Condition:
        return {"label": torch.tensor(prompts, device=device)}

    def null(self, condition: Condition) -> Condition:
        return {"label": torch.full_like(condition["label"], self.num_classes)}

    def predict(self, model: Forward, x: Tensor, t: Tensor, condition: Condition) -> Prediction:
        return Prediction.of(model(x, t, condition["label"]))


class NoConditioning:
    """For an unconditional network. Whatever `condition` holds is passed to it by name."""

    has_null = False

    def prompts(self, settings: SampleConfig) -> Sequence[int]:
        return range(1)

    def encode(self, prompts: Sequence[int], shape: Shape, device: torch.device) -> Condition:
        return {}

    def null(self, condition: Condition) -> Condition:
        return condition

    def predict(self, model: Forward, x: Tensor, t: Tensor, condition: Condition) -> Prediction:
        return Prediction.of(model(x, t, **condition))
