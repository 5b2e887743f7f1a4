"""Allocating one rank's share of a model that was built on the meta device."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from moediff.engine.zero.flat_weights import FlatWeights, Member
from moediff.engine.zero.internals import ExpertGroups, mark_split_expert
from moediff.engine.zero.shards import Placement
from moediff.models.matmul_weights import LOW_PRECISION_MODULES

ALIGNMENT = 8  # Matmuls are fastest, and grouped_mm only works, on weights aligned to 16 bytes.


class _Joined(NamedTuple):
    """Weights that are to become one parameter of `block`."""

    block: nn.Module
    attribute: str
    metas: dict[str, nn.Parameter]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return sum(meta.numel() for meta in self.metas.values())


@dataclass
class Placer:
    """Gives a model's parameters zeroed storage. Each is partitioned before the next one is made."""

    model: nn.Module
    whole_shapes: Mapping[str, torch.Size]
    expert_groups: ExpertGroups | None
    device: torch.device
    dtype: torch.dtype
    partition: Callable[[nn.Parameter], None] | None
    in_bf16: Collection[torch.Tensor] = ()  # The model's parameters that get bf16 in place of `dtype`.
    placements: list[Placement] = field(default_factory=list)
    flats: list[FlatWeights] = field(default_factory=list)

    def place_buffers(self) -> None:
        moved: dict[torch.Tensor, torch.Tensor] = {}  # A buffer that modules share stays one tensor.
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            if buffer not in moved:
                is_meta = buffer.is_meta
                moved[buffer] = (
                    torch.zeros_like(buffer, device=self.device) if is_meta else buffer.to(self.device)
                )
            setattr(*_owner(self.model, name), moved[buffer])
        for name, meta in list(self.model.named_parameters(remove_duplicate=False)):
            module, attribute = _owner(self.model, name)
            if attribute in getattr(module, "fixed_tables", ()):
                # As a buffer it stays whole, and is never rounded.
                delattr(module, attribute)
                module.register_buffer(attribute, torch.zeros_like(meta, device=self.device))

    def flatten(
        self, blocks: Sequence[nn.Module], group_settings: Mapping[str, Hashable], matmul_dtype: torch.dtype
    ) -> None:
        """Join the weights of each block that share an optimizer group, a process group and a dtype."""
        uses = Counter(meta for _, meta in self.model.named_parameters(remove_duplicate=False))
        joined: list[_Joined] = []
        for prefix, block in list(self.model.named_modules()):
            if block not in blocks or any(uses[meta] > 1 for meta in block.parameters()):
                continue  # A tied weight must stay one parameter.
            kinds: dict[tuple[Hashable, bool, bool, torch.dtype], dict[str, nn.Parameter]] = {}
            for name, meta in block.named_parameters(prefix):
                is_low = type(_owner(self.model, name)[0]) in LOW_PRECISION_MODULES
                kind = (
                    group_settings.get(name),
                    self._is_split(name, meta),
                    meta in self.in_bf16,
                    matmul_dtype if is_low else self.dtype,
                )
                kinds.setdefault(kind, {})[name] = meta
            for number, ((*_, dtype), metas) in enumerate(kinds.items()):
                aligned_first = sorted(metas.items(), key=lambda item: item[1].numel() % ALIGNMENT > 0)
                joined.append(_Joined(block, f"flat_weights_{number}", dict(aligned_first), dtype))
        # A flat parameter is unsharded until it is partitioned, so peak memory is lowest if the largest come
        # first.
        for each in sorted(joined, key=lambda each: -each.size):
            self._place_flat(each)

    def place_parameters(self) -> None:
        """Allocate the parameters that `flatten` did not join."""
        made: dict[torch.Tensor, nn.Parameter] = {}
        for name, meta in list(self.model.named_parameters(remove_duplicate=False)):
            if meta.is_meta:
                if meta not in made:  # A tied parameter is placed under its first name.
                    made[meta] = self._new_parameter(meta.shape, {name: meta})
                setattr(*_owner(self.model, name), made[meta])
        order = {name: index for index, name in enumerate(self.whole_shapes)}
        self.placements.sort(key=lambda placement: order[placement.name])

    def _place_flat(self, joined: _Joined) -> None:
        parameter = self._new_parameter(torch.Size([joined.size]), joined.metas)
        members = [Member(*_owner(self.model, name), meta.shape) for name, meta in joined.metas.items()]
        self.flats.append(FlatWeights(joined.block, parameter, members, joined.dtype))
        joined.block.register_parameter(joined.attribute, parameter)

    def _new_parameter(self, shape: torch.Size, metas: Mapping[str, nn.Parameter]) -> nn.Parameter:
        name, meta = next(iter(metas.items()))
        dtype = torch.bfloat16 if meta in self.in_bf16 else self.dtype
        parameter = nn.Parameter(torch.zeros(shape, device=self.device, dtype=dtype), meta.requires_grad)
        is_split, expert_rank = self._is_split(name, meta), 0
        if is_split:
            assert self.expert_groups is not None
            mark_split_expert(parameter, self.expert_groups)
            expert_rank = self.expert_groups.exchange.rank()
        if self.partition is not None:
            self.partition(parameter)
        first = 0
        for name, meta in metas.items():
            size, whole_shape = meta.numel(), self.whole_shapes[name]
            self.placements.append(
                Placement(name, parameter, first, size, whole_shape, expert_rank * size, is_split)
            )
            first += size
        return parameter

    def _is_split(self, name: str, meta: nn.Parameter) -> bool:
        return meta.shape != self.whole_shapes[name]


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
