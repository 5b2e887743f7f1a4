"""`moediff.Recipe`, the base of the built-in recipes and of users'. See docs/6-extend/extending.md."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

from moediff.config.dotted import import_class, instantiate
from moediff.config.own_settings import settings_schema
from moediff.config.pipeline import PipelineConfig
from moediff.config.section import validate
from moediff.distributed.device import default_device
from moediff.errors import UserError
from moediff.inference.components import load_component


class Recipe(ABC):
    """A model, a data set and losses in plain PyTorch. Name a subclass as a config's `recipe`.

    A nested class `Settings` declares, by annotations and defaults, the keys of the config's `settings`.
    The engine's other state is in a `TrainingJob`, where no attribute of a subclass can clash with it.
    """

    settings: Any
    device: torch.device
    step: int  # Updates done.

    # The prefix keeps these apart from the private names of a user's subclass.
    _moediff_config: Mapping[str, Any]
    _moediff_job: Any  # The `TrainingJob`, once the recipe is set up for training.
    _used: set[str]  # The config's sections that the recipe has asked for.

    @abstractmethod
    def model(self) -> nn.Module:
        """The model to train, with its initial weights. Called once on each rank, under the run's seed."""

    def dataset(self) -> Any:
        """Anything with `__len__` and `__getitem__`. By default, the class that `data.name` names."""
        self._used.add("data")
        data = self._moediff_config.get("data") or {}
        if (name := data.get("name")) is None:
            path = f"{type(self).__module__}.{type(self).__name__}"
            raise UserError(f"{path} has no data. Set data.name, or give it a dataset() method.")
        return instantiate("data.arguments", import_class("data.name", name), data["arguments"])

    def prepare(self, item: Any) -> Any:
        """Turn an item of the data set into a dict of tensors, arrays or numbers.

        Here and in `__getitem__`, the global random generators are seeded for this one example.
        """
        return item

    @abstractmethod
    def losses(self, model: Any, batch: dict[str, Any]) -> Any:
        """Means over the batch, by name. Those with a gradient are minimised, unless named `metric/…`."""

    def preview(self, model: Any) -> Any:
        """Images [N, C, H, W] in [-1, 1], a PIL image, or PIL images by caption. Runs on all ranks."""
        return None

    def component(self, name: str, model_class: Any = None) -> Any:
        """A part of the config's `pipeline`, on the CPU and in fp32. `None` if the config drops it."""
        self._used.add(f"pipeline.components.{name}")
        pipeline = validate(PipelineConfig, self._moediff_config.get("pipeline") or {})
        return load_component(pipeline, name, model_class)

    @classmethod
    def _moediff_create(cls, config: Mapping[str, Any]) -> Self:
        """Set the attributes before `__init__` runs, so that it needs no arguments and no `super()` call."""
        recipe = cls.__new__(cls)
        recipe.settings = validate(settings_schema(cls), config.get("settings") or {})
        recipe.device, recipe.step, recipe._moediff_config, recipe._used = default_device(), 0, config, set()
        recipe.__init__()  # type: ignore[misc]
        return recipe
