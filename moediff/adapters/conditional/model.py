"""A frozen base with any number of adapters, as one module."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moediff.adapters.conditional.config import AdapterConfig
from moediff.adapters.conditional.layers import AddUpdate, Holder, Levels, Update
from moediff.adapters.conditional.mappers import PyramidMapper, VectorMapper
from moediff.adapters.conditional.targets import PATTERNS, Target, targets_of
from moediff.errors import UserError, either
from moediff.models.modules import empty_parameters
from moediff.seeding import random_stream


class AdaptedModel(nn.Module):
    """Called like its base model, with `features` as a further argument.

    Adapters are added with their parameters on the meta device. An adapter's tensors are `mapper_NAME.*`,
    `encoder_NAME.*` and `base.LAYER.lora_NAME.*`. The updates are thus inside the base's blocks, and ZeRO-3
    gathers them together with those blocks.
    """

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base, self.holder = base.requires_grad_(False), Holder()
        self._no_split_modules = [*base._no_split_modules, "VectorMapper", "PyramidMapper"]

    def add_adapter(
        self,
        name: str,
        config: AdapterConfig,
        *,
        width: int = 0,
        first_level: int = 0,
        encoder: nn.Module | None = None,
    ) -> None:
        """Add the updates and the mapper of one adapter.

        `width` is the width of the encoder's vectors. `first_level` is the level of the pyramid that matches
        the base's finest grid.
        """
        is_global = config.mapper == "vector"
        levels = {
            target: 0 if is_global else first_level + target.depth
            for target in _checked_targets(self.base, name, config)
        }
        parts: list[nn.Module] = []
        with empty_parameters():
            for target, level in levels.items():
                layer = self.base.get_submodule(target.path)
                rank = _rank(name, config, layer.weight.shape[1])
                child = f"{target.slot}_{name}"
                parts.append(Update(layer, target.outputs, rank, config.c_dim, config.lora_scale))
                layer.add_module(child, parts[-1])
                layer.register_forward_hook(AddUpdate(child, self.holder, name, level, target.first_row))
            parts.append(
                VectorMapper(width, config.c_dim)
                if is_global
                else PyramidMapper(config.mapper, config.c_dim, set(levels.values()))
            )
        self.add_module(f"mapper_{name}", parts[-1])
        if encoder is not None:
            self.add_module(f"encoder_{name}", encoder)
            parts.append(encoder)
        for part in parts:
            part.requires_grad_(config.optimize)

    def forward(self, *arguments: Any, features: Mapping[str, Tensor], **options: Any) -> Any:
        """`features` maps each adapter to its encoder's output, or to images if the encoder is tuned.

        An adapter that is missing from `features` is turned off.
        """
        conditions: dict[str, Levels] = {}
        for name, values in features.items():
            encoder = getattr(self, f"encoder_{name}", None)
            conditions[name] = self.get_submodule(f"mapper_{name}")(encoder(values) if encoder else values)
        with self.holder.holding(conditions):
            return self.base(*arguments, **options)

    def enable_gradient_checkpointing(self) -> None:
        self.base.enable_gradient_checkpointing(self._checkpointed)

    def compile_blocks(self) -> None:
        if not hasattr(self.base, "compile_blocks"):
            raise UserError(f"train.compile does not work with a {type(self.base).__name__}. Turn it off.")
        self.base.compile_blocks()

    def _checkpointed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Recomputation happens after `forward` has returned, so it must restore that call's conditions."""
        conditions = self.holder.conditions

        def compute(*arguments: Any) -> Any:
            with self.holder.holding(conditions):
                return function(*arguments)

        # With reentrant checkpointing, no gradient would reach the mappers.
        return checkpoint(compute, *arguments, use_reentrant=False)


def owner_of(tensor: str) -> tuple[str, str] | None:
    """The adapter that a tensor of an `AdaptedModel` belongs to, and the tensor's name without it."""
    found = re.fullmatch(r"(mapper|encoder|base\..*\.(?:[kv]_)?lora)_([\w-]+)(\..*)", tensor)
    return (found[2], found[1] + found[3]) if found else None


def initial_tensor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """The initial value of a tensor of an update or a mapper. B is zero, so a new adapter changes nothing."""
    if name.endswith((".B.weight", ".bias")):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    random, std = random_stream(seed, "weights", name), math.prod(shape[1:]) ** -0.5
    if name.endswith(".A.weight"):
        values = std * random.standard_normal(shape)
    # He initialisation. With torch's default, the signal would vanish over 8 layers.
    elif shape[2:] == (3, 3):
        values = math.sqrt(2) * std * random.standard_normal(shape)
    else:
        values = random.uniform(-std, std, shape)
    return torch.from_numpy(values.astype(np.float32))


def _checked_targets(base: Any, name: str, config: AdapterConfig) -> list[Target]:
    def suits(targets: list[Target]) -> bool:
        return bool(targets) and (config.mapper == "vector" or not any(each.reads_text for each in targets))

    if suits(targets := targets_of(base, config.mode)):
        return targets
    fault = (
        "adapts layers that read the caption, whose tokens have no place on a pyramid's map"
        if targets
        else f"matches no layer of this {type(base).__name__}"
    )
    working = either(mode for mode in PATTERNS if suits(targets_of(base, mode)))
    raise UserError(f"adapters.{name}.mode is {config.mode}, which {fault}.\nUse {working}.")


def _rank(name: str, config: AdapterConfig, inputs: int) -> int:
    rank = config.rank if isinstance(config.rank, int) else int(inputs * config.rank)
    if rank == 0:
        raise UserError(
            f"adapters.{name}.rank is {config.rank} of a layer's {inputs} inputs: none. Raise it."
        )
    return rank
