"""TREAD's route (Krause et al.): in training, only some of each sample's tokens pass the middle blocks."""

from typing import NamedTuple

from torch import Tensor

from moediff.moe.context import RoutingContext


class TokenRoute(NamedTuple):
    """Under sequence parallelism the kept tokens are shared out anew, so that all ranks have equally many."""

    kept: Tensor  # int64 [B, K]: the positions of the kept tokens, in ascending order.
    first_block: int
    last_block: int  # Inclusive.

    def enter(self, stream: Tensor, context: RoutingContext) -> tuple[Tensor, Tensor]:
        """This rank's share of the kept tokens, and all tokens [B, T, D] for `leave`."""
        whole = context.all_tokens(stream)
        return self.own_kept(whole, context), whole

    def leave(self, stream: Tensor, whole: Tensor, context: RoutingContext) -> Tensor:
        """The other tokens rejoin with the values that they had at `enter`."""
        kept = context.all_tokens(stream)
        return context.own_tokens(whole.scatter(1, self.kept[..., None].expand_as(kept), kept)).contiguous()

    def own_kept(self, values: Tensor, context: RoutingContext) -> Tensor:
        """From `values` [B or 1, T, ...] of all tokens, those of this rank's share of the kept ones."""
        return select_tokens(values, context.own_tokens(self.kept))


def select_tokens(values: Tensor, positions: Tensor) -> Tensor:
    """`values` [B or 1, T, ...] at each sample's `positions` [B, K]."""
    rest = values.shape[2:]
    index = positions.view(*positions.shape, *[1] * len(rest)).expand(-1, -1, *rest)
    return values.expand(len(positions), *values.shape[1:]).gather(1, index)
