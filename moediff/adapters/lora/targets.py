"""Which weights of a model get an adapter, and what the adapter's tensors are called."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from torch import nn

from moediff.errors import UserError
from moediff.moe.experts import Experts
from moediff.moe.routers.base import Router

Part = Literal["lora_A", "lora_B", "lora_magnitude_vector"]


class Target(NamedTuple):
    """A layer, or one weight of stacked experts. Either is `count` matrices of `rows` × `columns`."""

    name: str
    is_stack: bool
    count: int  # type: ignore[assignment]
    rows: int
    columns: int

    @property
    def weight(self) -> str:
        """The name of the weight in the base model."""
        return self.name if self.is_stack else f"{self.name}.weight"

    def key(self, part: Part) -> str:
        """The name in the adapted model, and in checkpoints."""
        owner, _, stack = self.name.rpartition(".")
        return f"{owner}.adapters.{stack}.{part}" if self.is_stack else f"{self.name}.{part}.default.weight"


def find_targets(model: nn.Module, wanted: Sequence[str] | None) -> list[Target]:
    """The targets in a model that has no adapters yet.

    As in peft, `wanted` holds the ends of dotted names.
    """
    candidates = list(_candidates(model))
    if wanted is None:
        return candidates
    for ending in wanted:
        if not any(_matches(target.name, ending) for target in candidates):
            raise UserError(
                f"lora.targets has {ending!r}, which matches no layer of this {type(model).__name__} "
                f"that can be adapted{', as routers stay frozen' if _in_router(model, ending) else ''}.\n"
                f"Remove it, or use the end of one of these names: {_overview(candidates)}."
            )
    return [target for target in candidates if any(_matches(target.name, ending) for ending in wanted)]


def _candidates(model: nn.Module) -> Iterator[Target]:
    in_routers = _router_modules(model)
    for name, module in model.named_modules():
        if isinstance(module, Experts):
            for stack in ("up_weight", "down_weight"):
                yield Target(f"{name}.{stack}", True, *module.get_parameter(stack).shape)
        elif isinstance(module, nn.Linear | nn.Conv2d) and name not in in_routers:
            yield Target(name, False, 1, len(module.weight), module.weight.shape[1:].numel())


def _router_modules(model: nn.Module) -> set[str]:
    routers = ((name, module) for name, module in model.named_modules() if isinstance(module, Router))
    return {inner for name, router in routers for inner, _ in router.named_modules(prefix=name)}


def _in_router(model: nn.Module, ending: str) -> bool:
    return any(_matches(name, ending.removesuffix(".weight")) for name in _router_modules(model))


def _matches(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _overview(targets: Sequence[Target]) -> str:
    """The targets' names without the block numbers, so that each kind of layer is listed once."""
    return ", ".join(
        dict.fromkeys(re.sub(r".*(blocks|attentions|resnets)\.\d+\.", "", t.name) for t in targets)
    )
