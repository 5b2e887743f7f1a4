"""The group of ranks that split the tokens of the same samples under sequence parallelism."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moediff.config.layout import check_sequence_parallel
from moediff.distributed.collectives import all_gather_with_gradient
from moediff.errors import UserError


@dataclass(frozen=True, eq=False)
class SequenceGroup:
    """The argument of a model's `configure_sequence_parallel`. All ranks of a group make the same calls.

    A rank's loss may be a mean over its own tokens, or over all of them after `gather`: a run minimises
    the mean of the ranks' losses, and gradients flow back through every exchange.
    """

    process_group: ProcessGroup
    _ulysses: Callable[..., Tensor]

    @property
    def size(self) -> int:
        return self.process_group.size()

    @property
    def rank(self) -> int:
        return self.process_group.rank()

    def split(self, values: Tensor, dim: int = 1) -> Tensor:
        """This rank's contiguous share of the tokens along `dim`."""
        check_sequence_parallel(self.size, tokens=values.shape[dim])
        return values.chunk(self.size, dim)[self.rank]

    def gather(self, values: Tensor, dim: int = 1) -> Tensor:
        """The reverse of `split`."""
        return all_gather_with_gradient(values, self.process_group, dim)

    @torch.compiler.disable
    def attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """`F.scaled_dot_product_attention` over all tokens, from and to [B, heads, own tokens, width].

        An `attn_mask` covers all tokens, and is the same for all heads.
        """
        check_sequence_parallel(self.size, heads=key.shape[1])
        mask = options.get("attn_mask")
        if mask is not None and mask.dim() > 2 and mask.shape[-3] > 1:
            raise UserError("With parallel.sequence_parallel, an attn_mask must be the same for all heads.")
        if query.shape[1] != key.shape[1] and key.shape[1] % self.size:
            raise UserError(f"parallel.sequence_parallel must divide the {key.shape[1]} key and value heads.")
        return self._ulysses(query, key, value, **options)
