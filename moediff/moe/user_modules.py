"""A user's router, attention or norm inside a model that is built on the meta device.

The user writes an ordinary `__init__`. It always runs on the CPU, so that tables such as RoPE's get their
values, and it runs again under a seed of its own whenever the module's initial weights are needed.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moediff.config.dotted import import_class
from moediff.config.own_settings import checked_settings
from moediff.distributed.randomness import seeded_globals
from moediff.errors import UserError, summary_with_place
from moediff.seeding import random_stream

_RECORD = "_user_module"


@dataclass(frozen=True)
class UserModule:
    """How to construct a user's module."""

    key: str  # The config key that names the class.
    module_class: Any
    arguments: Mapping[str, Any]  # Passed by position. The names are for error messages.
    settings: SimpleNamespace
    parameter_names: tuple[str, ...] = ()

    def construct(self, source: np.random.Generator) -> nn.Module:
        """A new module on the CPU, whose random numbers all come from `source`."""
        name, arguments = self.module_class.__name__, self.arguments.values()
        module = self.module_class.__new__(self.module_class)
        vars(module)["settings"] = self.settings
        try:
            inspect.signature(module.__init__).bind(*arguments)
        except TypeError:
            raise UserError(
                f"{self.key}: {name}.__init__ must take the arguments (self, {', '.join(self.arguments)})."
            ) from None
        try:
            with torch.device("cpu"), seeded_globals(source):
                module.__init__(*arguments)
        except Exception as error:  # A user's code may fail in any way.
            raise UserError(f"{self.key}: {name} cannot be built. {summary_with_place(error)}.") from error
        if len(list(module.parameters())) < len(list(module.named_parameters(remove_duplicate=False))):
            raise UserError(f"{self.key}: {name} has one parameter under two names. Register it only once.")
        _frozen_parameters_to_buffers(module)
        return module


def build_user_module(
    key: str, path: str, base: type, settings_key: str, settings: Mapping[str, Any], **arguments: Any
) -> Any:
    """The module of the class `path`, with its parameters on the meta device and real buffers."""
    module_class = import_class(key, path, base)
    checked = SimpleNamespace(**dict(checked_settings(settings_key, module_class, settings)))
    record = UserModule(key, module_class, arguments, checked)
    module = record.construct(random_stream(0, "unsaved buffers"))
    for name, parameter in list(module.named_parameters()):
        empty = nn.Parameter(parameter.to("meta"))
        vars(empty).update(vars(parameter))  # Attributes for the optimizer, such as `lr_scale`.
        setattr(*_owner(module, name), empty)
    vars(module)[_RECORD] = replace(record, parameter_names=tuple(dict(module.named_parameters())))
    return module


def user_module(module: nn.Module) -> UserModule | None:
    """None for one of moediff's own modules."""
    return getattr(module, _RECORD, None)


def parameter_dtype(module: nn.Module, default: torch.dtype) -> torch.dtype:
    """The dtype of a user's module's parameters, or `default` if it has none."""
    names = getattr(module, _RECORD).parameter_names
    return attrgetter(names[0])(module).dtype if names else default


@contextmanager
def weights_in_fp32(module: nn.Module) -> Iterator[None]:
    """Inside, a user's module sees fp32 copies of its 16-bit weights. Gradients reach the originals."""
    replaced = []
    buffers = [name for name, buffer in module.named_buffers() if buffer.is_floating_point()]
    for name in [*getattr(module, _RECORD).parameter_names, *buffers]:
        owner, attribute = _owner(module, name)
        if (weight := getattr(owner, attribute)).dtype != torch.float32:
            # The engine turns the parameters of a block into plain attributes.
            tables: list[Any] = [owner._parameters, owner._buffers, vars(owner)]
            table = next(table for table in tables if attribute in table)
            replaced.append((table, attribute, weight))
            table[attribute] = weight.float()
    try:
        yield
    finally:
        for table, attribute, weight in replaced:
            table[attribute] = weight


class UserWeights:
    """The initial state of the users' modules in `model`. It depends only on the seed and their names."""

    def __init__(self, model: nn.Module, seed: int, prefix: str = "") -> None:
        self.seed = seed
        self.owners = {
            f"{name}.{key}": (name, record)
            for name, module in model.named_modules(prefix=prefix)
            if (record := user_module(module))
            for key in module.state_dict()
        }
        self._latest: dict[str, Tensor] = {}  # The state of one module, as its tensors are read in a row.

    def __contains__(self, name: str) -> bool:
        return name in self.owners

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._latest:
            owner, record = self.owners[name]
            module = record.construct(random_stream(self.seed, "weights", owner))
            self._latest = module.state_dict(prefix=f"{owner}.")
        return self._latest[name].flatten()[start:stop].clone()


def _frozen_parameters_to_buffers(module: nn.Module) -> None:
    """Checkpoints hold trained parameters and buffers, but no frozen parameters."""
    for name, parameter in list(module.named_parameters()):
        if not parameter.requires_grad:
            owner, attribute = _owner(module, name)
            delattr(owner, attribute)
            owner.register_buffer(attribute, parameter.detach())


def _owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute
