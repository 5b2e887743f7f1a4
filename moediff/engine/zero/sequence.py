"""Sequence parallelism, with DeepSpeed's Ulysses attention (Jacobs et al.).

DeepSpeed's engine is unaware of it, and averages gradients over all ranks as usual.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from moediff.distributed.cluster import neighbours
from moediff.distributed.sequence import SequenceGroup
from moediff.engine.zero import internals

HOOK = "configure_sequence_parallel"


def sequence_group(size: int) -> SequenceGroup:
    """This rank's group of `size` consecutive ranks. All ranks must call this together."""
    ranks = neighbours(size)
    assert ranks is not None
    # DeepSpeed has tokens before heads, and torch has them after.
    exchange = internals.DistributedAttention(_attend, ranks, scatter_idx=2, gather_idx=1)

    def ulysses(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        return exchange(*_swapped(query, key, value), batch_dim_idx=0, **options).transpose(1, 2)

    return SequenceGroup(ranks, ulysses)


def _attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Attention over all tokens, for this rank's heads."""
    return F.scaled_dot_product_attention(*_swapped(query, key, value), **options).transpose(1, 2)


def _swapped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
