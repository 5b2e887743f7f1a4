"""What differs between the ZeRO stages: where the fp32 weights are, and what clips and skips a step."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moediff.engine.zero import internals
from moediff.engine.zero.flat_weights import without_children
from moediff.engine.zero.shards import Placement, Shard


class Stage(Protocol):
    held: list[Shard]  # All fp32 weights on this rank.
    owned: list[Shard]  # The weights that this rank averages and saves. Each element has exactly one owner.

    def publish(self) -> None:
        """After a write to the `owned` weights on all ranks, make the model use them."""

    def backward(self, loss: Tensor, loss_scale: float) -> None: ...

    def apply_step(self, loss_scale: float) -> Tensor | None:
        """Clip and step. Return the gradient norm, or None if it is not finite: then nothing has changed."""


class Partitioned:
    """Stages 1 to 3, where DeepSpeed's optimizer does the work."""

    def __init__(
        self, engine: Any, placements: Sequence[Placement], flat_blocks: Sequence[nn.Module]
    ) -> None:
        self.engine, self.flat_blocks = engine, flat_blocks
        is_stage3 = engine.zero_optimization_stage() == 3
        find_shards = internals.stage3_shards if is_stage3 else internals.stage12_shards
        self._publish = internals.stage3_publish if is_stage3 else internals.stage12_publish
        self.held = self.owned = [
            shard for shard in find_shards(engine, placements) if shard.stop > shard.start
        ]

    def publish(self) -> None:
        self._publish(self.engine)

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        internals.set_loss_scale(self.engine, loss_scale)
        self.engine.backward(loss)

    def apply_step(self, loss_scale: float) -> Tensor | None:
        with without_children(self.flat_blocks):  # ZeRO-3 walks the whole model three times.
            self.engine.step()
        return torch.as_tensor(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else None


class Replicated:
    """Stage 0, where DeepSpeed reports no norm and would apply a non-finite step.

    Each parameter gets one owner among its replicas, so that the EMA and saving are sharded here too.
    """

    def __init__(
        self,
        engine: Any,
        placements: Sequence[Placement],
        replicas: dist.ProcessGroup | None,
        max_norm: float,
    ) -> None:
        self.engine, self.max_norm = engine, max_norm
        self.held = [Shard.of(placed, 0, placed.size, placed.parameter, 0) for placed in placements]
        self.owners: list[tuple[Shard, dist.ProcessGroup | None, int]] = []
        loads: dict[bool, list[int]] = {}
        for placement, shard in zip(placements, self.held, strict=True):
            group = replicas if placement.is_split else None
            load = loads.setdefault(placement.is_split, [0] * dist.get_world_size(group))
            owner = load.index(min(load))
            load[owner] += shard.master.numel()
            self.owners.append((shard, group, owner))
        self.owned = [shard for shard, group, owner in self.owners if dist.get_rank(group) == owner]

    def publish(self) -> None:
        for shard, group, owner in self.owners:
            dist.broadcast(shard.weights, group=group, group_src=owner)

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        self.engine.backward(loss * loss_scale)

    def apply_step(self, loss_scale: float) -> Tensor | None:
        squares = torch.zeros((), dtype=torch.float64, device=self.engine.device)
        if self.owned:
            squares += torch.nn.utils.get_total_norm(_gradients(self.owned)).double() ** 2
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item()) / loss_scale
        if math.isfinite(norm):
            clip = min(1.0, self.max_norm / (norm + 1e-6)) if self.max_norm else 1.0
            torch._foreach_mul_(_gradients(self.held), clip / loss_scale)
        else:
            self.engine.zero_grad()  # The optimizer skips parameters with no gradient.
        self.engine.step()
        return torch.tensor(norm, dtype=torch.float64) if math.isfinite(norm) else None


def _gradients(shards: Sequence[Shard]) -> list[Tensor]:
    return [shard.master.grad for shard in shards if shard.master.grad is not None]
