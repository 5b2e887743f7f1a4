"""A trained adapter, whatever its format, and how it becomes the start of a run with one rank and scale."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from moediff.adapters.lora.settings import LoraSettings
from moediff.adapters.lora.targets import Part, Target, find_targets
from moediff.adapters.lora.weights import Adapter, from_matrices, read_adapter, read_slice
from moediff.checkpoint.reader import RangeReader
from moediff.config.section import section_schema, validate
from moediff.errors import UserError


class StoredLayer(NamedTuple):
    """The adapter of one target. The leading axis counts its experts, and is 1 for an ordinary layer."""

    a: Tensor  # [count, rank, columns]
    b: Tensor  # [count, rows, rank]
    magnitude: Tensor | None  # [count, rows], under DoRA.
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[1]


@dataclass(frozen=True)
class StoredAdapter:
    origin: str
    layers: Mapping[str, StoredLayer]  # By the name of the target.
    rslora: bool = False

    @classmethod
    def of_run(
        cls, origin: str, read: RangeReader, targets: Sequence[Target], settings: LoraSettings
    ) -> "StoredAdapter":
        layers = {}
        for target in targets:
            a, b, lengths = zip(
                *(read_adapter(read, target, settings, n) for n in range(target.count)), strict=True
            )
            magnitude = torch.stack(lengths) if settings.dora else None
            layers[target.name] = StoredLayer(torch.stack(a), torch.stack(b), magnitude, settings.scale)
        return cls(origin, layers, settings.rslora)

    def settings_for(self, model: nn.Module, given: Mapping[str, Any]) -> LoraSettings:
        """The adapter's own settings under the `given` keys, which must leave room for all of it."""
        layers = self.layers.values()
        rank, dora = max(layer.rank for layer in layers), any(layer.magnitude is not None for layer in layers)
        own = {"rank": rank, "dora": dora, "rslora": self.rslora, "targets": _endings(model, self.layers)}
        settings: LoraSettings = validate(
            section_schema("lora", LoraSettings), {"lora": own | dict(given)}
        ).lora
        if settings.rank < rank:
            raise UserError(
                f"{self.origin} has rank {rank}, which does not fit into a lora.rank of {settings.rank}.\n"
                f"Set lora.rank={rank} or more, or leave it out."
            )
        if dora and not settings.dora:
            raise UserError(f"{self.origin} is a DoRA, so lora.dora cannot be false. Leave it out.")
        covered = {target.name for target in find_targets(model, settings.targets)}
        if lost := [name for name in self.layers if name not in covered]:
            cure = f"[{','.join(own['targets'])}]" if own["targets"] else "null"  # type: ignore[arg-type]
            raise UserError(
                f"{self.origin} adapts {len(lost)} layer(s) that lora.targets leaves out, such as "
                f"{lost[0]}.\nLeave lora.targets out, or set lora.targets={cure}."
            )
        if "alpha" in given:
            return settings
        scale = mode([abs(layer.scale) for layer in layers if layer.scale] or [1.0])
        alpha = scale * (math.sqrt(settings.rank) if settings.rslora else settings.rank)
        # Rounding gives back the very alpha from which the scale was computed.
        return settings.model_copy(update={"alpha": float(f"{alpha:.12g}")})

    def weights(self, fresh: RangeReader, targets: Sequence[Target], settings: LoraSettings) -> RangeReader:
        """A reader of an adapted model that computes what this adapter does, under other `settings` too.

        `fresh` has the initial weights of that model, which serve for the layers and ranks that are new.
        """
        parts = {
            target.key(part): (target, number)
            for target in targets
            if target.name in self.layers
            for number, part in enumerate(get_args(Part))
        }

        def read(name: str, start: int, stop: int) -> Tensor:
            if name not in parts:
                return fresh(name, start, stop)
            target, number = parts[name]
            size = (settings.rank * target.columns, target.rows * settings.rank, target.rows)[number]

            def make(index: int) -> Any:
                return _converted(self.layers[target.name], index, fresh, target, settings)[number]

            return from_matrices(make, size, start, stop)

        return read


def _converted(
    layer: StoredLayer, index: int, fresh: RangeReader, target: Target, settings: LoraSettings
) -> Adapter:
    """B takes up any difference in scale. Added ranks have a random A, so that they can learn, and no B."""
    a = read_slice(fresh, target.key("lora_A"), index, settings.rank, target.columns).clone()
    b = torch.zeros(target.rows, settings.rank)
    a[: layer.rank] = layer.a[index]
    b[:, : layer.rank] = layer.b[index].double() * (layer.scale / settings.scale)
    if not settings.dora:
        return Adapter(a, b, None)
    if layer.magnitude is not None:
        return Adapter(a, b, layer.magnitude[index].float())
    weight = read_slice(fresh, target.weight, index, target.rows, target.columns).double()
    magnitude = Adapter(a, b, None).applied_to(weight, settings.scale).norm(dim=1).float()
    b[magnitude == 0] = 1  # DoRA cannot normalise a row of zeros, and its magnitude keeps it at zero.
    return Adapter(a, b, magnitude)


def _endings(model: nn.Module, names: Collection[str]) -> list[str] | None:
    """A short `lora.targets` that selects the layers with these names."""
    candidates = [target.name for target in find_targets(model, None)]
    if len(names) == len(candidates):
        return None

    def endings_of(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[n:]) for n in reversed(range(len(parts))) if not parts[n].isdigit()]

    selects_others: dict[str, bool] = defaultdict(bool)
    for name in candidates:
        for ending in endings_of(name):
            selects_others[ending] |= name not in names
    chosen = (
        next((ending for ending in endings_of(name) if not selects_others[ending]), name)
        for name in candidates
        if name in names
    )
    return list(dict.fromkeys(chosen))
