"""What a router knows beyond its own tokens: which samples share statistics, and the step.

Shapes in this package: B samples, T tokens a sample, N = B·T, G routing groups, E routed experts,
D hidden size.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moediff.distributed.collectives import all_gather, all_reduce_sum
from moediff.distributed.sequence import SequenceGroup


@dataclass(frozen=True)
class RoutingContext:
    """A batch is either cut into routing groups, or is this rank's part of one group that spans `ranks`.

    The default treats the whole batch as one group. With a `sequence`, this rank has only a slice of each
    sample's tokens, and `ranks` are those that have the same slice of other samples.
    """

    group_size: int | None = None
    ranks: ProcessGroup | None = None
    step: int | None = None
    sequence: SequenceGroup | None = None
    # Whether the caller computes all layers' losses at once, from their `loss_terms`.
    defers_losses: bool = False

    def all_tokens(self, values: Tensor) -> Tensor:
        """[B, own tokens, C] → [B, T, C], with gradient."""
        return values if self.sequence is None else self.sequence.gather(values)

    def own_tokens(self, values: Tensor) -> Tensor:
        """[B, T, C] → [B, own tokens, C]."""
        return values if self.sequence is None else self.sequence.split(values)

    def sequence_sum(self, sums: Tensor) -> Tensor:
        """From sums over this rank's tokens to sums over all of them, with gradient."""
        return sums if self.sequence is None else all_reduce_sum(sums, self.sequence.process_group)

    def sequence_mean(self, means: Tensor) -> Tensor:
        return means if self.sequence is None else self.sequence_sum(means) / self.sequence.size

    def row_bound(self, rows: int) -> int | None:
        """`max_rows` for experts that take `rows` tokens in all. It is unknown for a slice of the tokens."""
        return rows if self.sequence is None else None

    def group_sum(self, values: Tensor) -> Tensor:
        """[B, ...] → [G, ...], with gradient."""
        return self.ranks_sum(self.own_group_sum(values))

    def own_group_sum(self, values: Tensor) -> Tensor:
        """[B, ...] → [G, ...], over this rank's samples alone."""
        return self._by_group(values).sum(1)

    def ranks_sum(self, sums: Tensor) -> Tensor:
        """Add the `own_group_sum` of the other ranks that share the routing group."""
        return sums if self.ranks is None else all_reduce_sum(sums, self.ranks)

    def group_mean(self, values: Tensor, included: Tensor) -> Tensor:
        """[B, C] → [G, C]: the mean over the `included` [B] samples, or 0 in a group with none."""
        weight = included[:, None].to(values.dtype)
        sums = self.group_sum(torch.cat([values * weight, weight], dim=1))
        return sums[:, :-1] / sums[:, -1:].clamp(min=1)

    def pool(self, values: Tensor) -> Tensor:
        """[B, T, C] → [G, tokens in a group, C], without gradient."""
        pooled = self._by_group(self.all_tokens(values.detach())).flatten(1, 2)
        return pooled if self.ranks is None else all_gather(pooled, self.ranks, dim=1)

    def own_part(self, pooled: Tensor, samples: int) -> Tensor:
        """The reverse of `pool`: this rank's tokens [B, T, C], where B is `samples`."""
        if self.ranks is not None:
            pooled = pooled.chunk(self.ranks.size(), dim=1)[self.ranks.rank()]
        return self.own_tokens(pooled.reshape(samples, -1, pooled.shape[-1]))

    def _by_group(self, values: Tensor) -> Tensor:
        if self.ranks is not None or self.group_size is None:
            return values[None]
        return values.unflatten(0, (-1, self.group_size))
