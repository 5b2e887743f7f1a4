"""A network as checkpoints and diffusers folders describe it: a class and its arguments."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from moediff.checkpoint.pretrained import limiting_tensors
from moediff.config.section import validate
from moediff.errors import UserError, either
from moediff.models.dit_config import DiTConfig
from moediff.moe.config import BaseMoEConfig


class Family(NamedTuple):
    module: str
    condition: Literal["label", "text", "none"]


# The only classes that a file can make us build.
FAMILIES = {
    "DiT": Family("moediff.models.dit", "label"),
    "PixArtTransformer2DModel": Family("diffusers", "text"),
    "UNet2DConditionModel": Family("diffusers", "text"),
    "UNet2DModel": Family("diffusers", "none"),
    "PixelUNet": Family("moediff.models.unet", "none"),
}


@dataclass(frozen=True)
class Network:
    class_name: str
    architecture: dict[str, Any]

    @classmethod
    def of(cls, model: Any) -> "Network":
        return cls.from_config(type(model).__name__, model.config)

    @classmethod
    def from_config(cls, class_name: str, config: dict[str, Any]) -> "Network":
        """diffusers marks its own notes with an underscore."""
        return cls(class_name, {key: value for key, value in config.items() if not key.startswith("_")})

    @property
    def family(self) -> Family:
        if self.class_name not in FAMILIES:
            raise UserError(f"moediff does not know the model {self.class_name}, only {either(FAMILIES)}.")
        return FAMILIES[self.class_name]

    @cached_property
    def dit(self) -> DiTConfig | None:
        """The settings of one of our own class-conditional models."""
        return validate(DiTConfig, self.architecture) if self.class_name == "DiT" else None

    @property
    def moe(self) -> BaseMoEConfig | None:
        return dit.moe if (dit := self.dit) else None

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        if dit := self.dit:
            return dit.sample_shape
        size = self.architecture["sample_size"]
        height, width = (size, size) if isinstance(size, int) else size
        return self.architecture["in_channels"], height, width

    def describe(self) -> str:
        if (dit := self.dit) is None:
            return self.class_name
        family = f"{dit.moe.router} with {dit.moe.num_experts} routed experts" if dit.moe else "dense"
        return f"{family}, depth {dit.depth}, width {dit.hidden_size}"

    def changes_since(self, stored: dict[str, Any]) -> list[str]:
        """Weights do not show every argument, such as the heads. Either side may leave defaults out."""
        now = json.loads(json.dumps(self.architecture))
        return [
            f"the network's {key} was {value} and is now {now[key]}"
            for key, value in stored.items()
            if now.get(key, value) != value
        ]

    def build(self) -> Any:
        """The model with its parameters on the meta device. Tables that no file holds have their values."""
        model_class = getattr(import_module(self.family.module), self.class_name)
        with torch.device("meta") if self.dit else empty_parameters(), limiting_tensors():
            return model_class.from_config(self.architecture)


def innermost_blocks(model: nn.Module) -> list[nn.Module]:
    """What ZeRO-3 gathers at once. It cannot follow the outer ones, which a UNet calls by keyword."""
    names = _block_names(model)
    return [
        module
        for module in model.modules()
        if type(module).__name__ in names
        and sum(type(part).__name__ in names for part in module.modules()) == 1
    ]


def _block_names(model: nn.Module) -> set[str]:
    """Its own, or else those of the models that it wraps."""
    own = getattr(model, "_no_split_modules", None)
    return set(own or ()) or {name for part in model.children() for name in _block_names(part)}


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules that are made inside get their parameters on the meta device, and real buffers."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
