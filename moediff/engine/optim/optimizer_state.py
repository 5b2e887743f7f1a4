"""Any optimizer's state as tensors by name, which another layout can read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from moediff.checkpoint.writer import Piece
from moediff.engine.zero.shards import Shard
from moediff.errors import UserError

Number = bool | int | float
GroupNumbers = dict[str, dict[str, Number]]  # The key is a group's "treatment" entry, which is its name.


class Stored(Protocol):
    @property
    def tensors(self) -> Mapping[str, Any]:
        """The stored tensors by key. Each entry has a `shape`."""

    def read(self, key: str, start: int, stop: int) -> Tensor: ...

    def read_whole(self, key: str) -> Tensor: ...


def optimizer_pieces(optimizer: Optimizer, owned: Iterable[Shard]) -> Iterator[Piece]:
    for shard in owned:
        for slot, values in optimizer.state.get(shard.master, {}).items():
            key = f"{slot}/{shard.name}"
            if isinstance(values, Tensor) and values.shape == shard.master.shape:
                yield Piece(f"optimizer/{key}", shard.whole_shape, shard.start, shard.within(values))
            elif shard.start > 0 or values is None:
                continue  # State that is not per element is written by the rank that has the first element.
            elif isinstance(values, Tensor):
                yield Piece(f"optimizer/{key}", values.shape, 0, values)
            elif isinstance(values, Number):
                number = torch.tensor(values, dtype=torch.float64 if isinstance(values, float) else None)
                yield Piece(f"optimizer_numbers/{key}", number.shape, 0, number)
            else:
                raise UserError(f"it keeps a {type(values).__name__} as {slot!r}")


def restore_optimizer(optimizer: Optimizer, held: Sequence[Shard], stored: Stored) -> None:
    slots: dict[str, list[tuple[str, str, str]]] = {}
    arrays = set()
    for key, entry in stored.tensors.items():
        if key.startswith(("optimizer/", "optimizer_numbers/")):
            kind, slot, name = key.split("/", 2)
            slots.setdefault(name, []).append((key, kind, slot))
            if len(entry.shape):
                arrays.add(slot)  # A scalar parameter's moments would otherwise look like step counts.

    optimizer.state.clear()
    for shard in held:
        for key, kind, slot in slots.get(shard.name, []):
            state, device = optimizer.state[shard.master], shard.master.device
            if kind == "optimizer_numbers":
                state[slot] = stored.read_whole(key).item()
            elif slot in arrays and tuple(stored.tensors[key].shape) == shard.whole_shape:
                values = stored.read(key, shard.start, shard.stop)
                if slot not in state:
                    state[slot] = torch.zeros_like(shard.master, dtype=values.dtype)
                shard.within(state[slot]).copy_(values)
            else:
                values = stored.read_whole(key)
                # torch keeps scalars on the host, unless the optimizer is fused.
                is_on_host = values.dim() == 0 and slot not in arrays and not optimizer.defaults.get("fused")
                state[slot] = values if is_on_host else values.to(device)


class GroupCounters:
    """Tracks the numbers that an optimizer changes in its groups. Many keep their step count there."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.groups = list(optimizer.param_groups)
        self.initial = self._at_step_start = [_numbers(group) for group in self.groups]
        self._depth = 0  # A subclass's call of `super().step()` may run the hooks again.
        optimizer.register_step_pre_hook(self._rewind)
        optimizer.register_step_post_hook(self._leave)

    def begin_step(self) -> None:
        self._at_step_start = [_numbers(group) for group in self.groups]

    def _rewind(self, optimizer: Optimizer, *_: Any) -> None:
        """Reset the counters, because ZeRO-3 calls `step()` once per buffer and each call would count."""
        self._depth += 1
        for group, numbers in zip(self.groups, self._at_step_start, strict=True):
            if self._depth == 1 and any(group is stepped for stepped in optimizer.param_groups):
                _replace_numbers(group, numbers)

    def _leave(self, *_: Any) -> None:
        self._depth -= 1

    def changed(self) -> GroupNumbers:
        found = {
            group["treatment"]: {key: now for key, now in _numbers(group).items() if initial.get(key) != now}
            for group, initial in zip(self.groups, self.initial, strict=True)
        }
        return found if any(found.values()) else {}

    def restore(self, changed: GroupNumbers) -> None:
        """Restore the counters. A group that is new since the checkpoint takes those of the first group."""
        first = next(iter(changed.values()), {})
        for group, initial in zip(self.groups, self.initial, strict=True):
            _replace_numbers(group, initial | changed.get(group["treatment"], first))


def _numbers(group: dict[str, Any]) -> dict[str, Number]:
    return {key: value for key, value in group.items() if key != "lr" and isinstance(value, Number)}


def _replace_numbers(group: dict[str, Any], numbers: dict[str, Number]) -> None:
    for key in _numbers(group).keys() - numbers.keys():
        del group[key]
    group.update(numbers)
