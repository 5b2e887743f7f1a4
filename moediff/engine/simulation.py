"""One process as rank 0 of a large job, on torch's fake process group."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from moediff.distributed.cluster import Cluster
from moediff.engine.cluster import join_cluster


@contextmanager
def simulated_cluster(ranks: int) -> Iterator[Cluster]:
    """Shapes and calls are those of a real rank, but values are not. A process can enter this only once."""
    exchange = dist.all_to_all_single

    def echo(received: Tensor, sent: Tensor, *splits: Any, **options: Any) -> Any:
        # Some versions of the fake group leave `received` unwritten, and the counts in it decide shapes.
        work = exchange(received, sent, *splits, **options)
        received.copy_(sent)
        return work

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    with patch.object(dist, "all_to_all_single", echo), join_cluster() as cluster:
        yield cluster
