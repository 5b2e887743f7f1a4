"""What our own families share: their models are diffusers `ModelMixin`s, built on the meta device."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from moediff.checkpoint.pretrained import limiting_tensors
from moediff.checkpoint.reader import RangeReader
from moediff.data.shapes import Shape
from moediff.families.base.costs import Costs, TracedCosts
from moediff.families.base.family import Family
from moediff.kernels.names import KernelName
from moediff.models.modules import empty_parameters
from moediff.moe.config import BaseMoEConfig


class BuiltInFamily(Family):
    """No rank ever holds a whole model: weights are made and read by name and range."""

    is_built_in = True
    title: ClassVar[str]  # For messages, as in "not a DiT".
    # The classes that a stored model may name, each with the module that has it.
    classes: ClassVar[Mapping[str, str]]

    @classmethod
    def of(cls, model: Any) -> Self:
        """The family instance that describes `model`.

        Config keys with an underscore are diffusers' metadata.
        """
        arguments = {key: value for key, value in model.config.items() if not key.startswith("_")}
        return cls(type(model).__name__, arguments)

    def with_defaults(self) -> Self:
        """With diffusers' defaults written out, since a later version may change them."""
        return self.of(self.build())

    @property
    def sample_shape(self) -> Shape:
        size = self.architecture["sample_size"]
        height, width = (size, size) if isinstance(size, int) else size
        return self.architecture["in_channels"], height, width

    @property
    def moe(self) -> BaseMoEConfig | None:
        return None

    @property
    def own_classes(self) -> list[str]:
        return []

    @property
    def model_class(self) -> Any:
        return getattr(import_module(self.classes[self.class_name]), self.class_name)

    def model(self) -> nn.Module:
        return self.model_class.from_config(self.architecture)

    def build(self) -> Any:
        """A new model with its parameters on the meta device.

        Buffers that no file stores have real values.
        """
        with empty_parameters(), limiting_tensors():
            return self.model()

    @cached_property
    def _outline(self) -> nn.Module:
        return self.build()

    @abstractmethod
    def initial_weights(self, seed: int) -> RangeReader:
        """Values depend only on the seed and the tensor's name, so each rank can make its own range."""

    def load(self, state: Mapping[str, Tensor]) -> Any:
        model = self.build()
        model.load_state_dict(state, assign=True)
        return model

    def file_config(self) -> dict[str, Any]:
        """With the defaults and the version that diffusers writes."""
        outline: Any = self._outline
        return json.loads(outline.to_json_string()) | super().file_config()

    def costs(self, caption_tokens: int, kernel: KernelName) -> Costs:
        model = self.build().to("meta")
        return TracedCosts.of_denoiser(model, self.conditioning(), self.shape_in_use, caption_tokens)
