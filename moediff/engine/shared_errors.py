"""Keeping the ranks in step through errors that a run survives, such as those of a score or a preview."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moediff.data.workers import warn
from moediff.distributed.cluster import SHARED_ERRORS, Cluster, is_lost_contact
from moediff.errors import TrainingError, explanation, summary


@contextmanager
def failing_together(cluster: Cluster) -> Iterator[None]:
    """Like `Cluster.together`, but for any error. The block may call the model, but not `Cluster.gather`.

    The ranks meet in the host group, which the model never uses. So if a failed rank leaves others waiting
    in one of the model's collectives, the job ends with a time-out, and no two collectives are mismatched.
    """
    with cluster.together():
        try:
            yield
        except Exception as error:
            if cluster.ranks == 1 or is_lost_contact(error):
                raise
            warn(f"{explanation(error)}. Waiting for the other ranks…")
            if cluster.device.type == "cuda":  # It may have queued a collective that others never join.
                torch.cuda.synchronize(cluster.device)
            if isinstance(error, SHARED_ERRORS):
                raise
            raise TrainingError(summary(error)) from error
