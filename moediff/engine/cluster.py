"""Joining the other ranks, with DeepSpeed."""

from collections.abc import Iterator
from contextlib import contextmanager

from moediff.distributed.cluster import Cluster, join_ranks
from moediff.engine.zero import internals


@contextmanager
def join_cluster(timeout_seconds: float = 0) -> Iterator[Cluster]:
    with join_ranks(timeout_seconds) as cluster:
        internals.adopt_process_group()
        yield cluster
