"""`moediff.Recipe`. docs/6-extend/own-recipes.md is its manual."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from moediff.config.dotted import import_class, instantiate
from moediff.errors import UserError
from moediff.recipes.own.components import load_component
from moediff.recipes.own.config import CustomConfig


class Recipe(ABC):
    """A model, a data set and losses in plain PyTorch. Name a subclass as a config's `recipe`.

    A nested class `Settings` declares, by annotations and defaults, the keys of the config's `settings`.
    """

    settings: Any
    device: torch.device
    step: int  # Updates done.
    _config: CustomConfig
    _used: set[str]  # The config's sections that the recipe has asked for.

    @abstractmethod
    def model(self) -> nn.Module:
        """The model to train, with its initial weights. Called once on each rank, under the run's seed."""

    def dataset(self) -> Any:
        """Anything with `__len__` and `__getitem__`. By default, the class that `data.name` names."""
        data = self._config.data
        self._used.add("data")
        if data.name is None:
            raise UserError(
                f"{self._config.recipe} has no data. Set data.name, or give it a dataset() method."
            )
        return instantiate("data.arguments", import_class("data.name", data.name), data.arguments)

    def prepare(self, item: Any) -> Any:
        """From an item of the data set to a dict of tensors, arrays or numbers.

        Here and in `__getitem__`, the global generators are seeded for this one example.
        """
        return item

    @abstractmethod
    def losses(self, model: Any, batch: dict[str, Any]) -> Any:
        """Means over the batch, by name. Those with a gradient are minimised, but no `metric/…`."""

    def preview(self, model: Any) -> Any:
        """Images [N, C, H, W] in [-1, 1], a PIL image, or PIL images by caption. Runs on all ranks."""
        return None

    def component(self, name: str, model_class: Any = None) -> Any:
        """A part of the config's `pipeline`, on the CPU and in fp32. `None` if the config drops it."""
        self._used.add(f"pipeline.components.{name}")
        return load_component(self._config.pipeline, name, model_class)
