"""Slow work, such as a large model's checksum, that one rank does for all the ranks of its host."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

_CONNECTORS: list[Callable[[], dist.Store]] = []
_REQUESTS: Counter[str] = Counter()


@contextmanager
def sharing_through(connect: Callable[[], dist.Store]) -> Iterator[None]:
    """Inside, `once_per_host` reaches the other ranks through the store that `connect` returns."""
    _CONNECTORS.append(connect)
    try:
        yield
    finally:
        _CONNECTORS.pop()


def once_per_host(subject: str, compute: Callable[[], str]) -> str:
    """The result of `compute`, from the first rank on this host that asks about `subject`.

    It is no collective, so any subset of the ranks may call it. Hosts share nothing, because each may have
    its own copy of a file.
    """
    if not _CONNECTORS:
        return compute()
    _REQUESTS[subject] += 1  # A file may have changed by the time that a rank asks again.
    store, key = _CONNECTORS[-1](), f"{socket.gethostname()}/{_REQUESTS[subject]}/{subject!a}"
    if store.add(f"claims/{key}", 1) > 1:
        result = ""
        with suppress(dist.DistError):  # The rank that holds the store may have failed and left.
            result = store.get(f"results/{key}").decode()
        # If the first rank has failed, this one repeats the work to get the error for itself.
        return result or compute()
    result = ""
    try:
        result = compute()
    finally:
        store.set(f"results/{key}", result)
    return result
