"""Joining the other ranks, under the deepspeed launcher, torchrun or none, and agreeing with them."""

import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from moediff.distributed.collectives import all_gather
from moediff.distributed.device import keep_freed_memory, uses_gpu
from moediff.distributed.once_per_host import sharing_through
from moediff.errors import DamagedCheckpointError, TrainingError, UserError, summary

# Start-up has a long time-out of its own, because ranks import, list data and load at different speeds.
START_UP_TIMEOUT = timedelta(minutes=30)
SHARED_ERRORS = (DamagedCheckpointError, UserError, TrainingError)

# The index among `SHARED_ERRORS`, the message, and the rank that raised it.
ErrorReport = tuple[int, str, str]

_RENDEZVOUS: list[tuple[dist.Store, int, int]] = []
_RUNS = count()


@dataclass(frozen=True)
class Cluster:
    rank: int
    ranks: int
    device: torch.device
    # A Gloo group of all ranks, in which they can exchange decisions without waiting for a GPU.
    host_group: dist.ProcessGroup | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """All ranks' JSON values other than `None`, in rank order.

        If all are `None`, it costs one small all-reduce.
        """
        text = b"" if value is None else json.dumps(value).encode()
        group, longest = self.host_group or dist.group.WORLD, np.array([len(text)])
        assert group is not None
        dist.all_reduce(torch.from_numpy(longest), dist.ReduceOp.MAX, group)
        if longest[0] == 0:
            return []
        padded = torch.frombuffer(bytearray(text.ljust(longest[0])), dtype=torch.uint8)
        texts = map(bytes, all_gather(padded[None], group, dim=0).numpy())
        return [json.loads(text) for text in texts if text.strip()]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise one rank's error on all of them. The block must not contain collectives."""
        report = None
        try:
            yield
        except SHARED_ERRORS as error:
            report = self.describe_error(error)
        self.raise_first(self.gather(report))

    def describe_error(self, error: Exception) -> ErrorReport:
        """Convert one of the `SHARED_ERRORS` to JSON values that `gather` can send."""
        kind = [isinstance(error, kind) for kind in SHARED_ERRORS].index(True)
        return kind, str(error), f"rank {self.rank} on {socket.gethostname()}"

    def raise_first(self, reports: Sequence[ErrorReport]) -> None:
        if reports:
            kind, message, origin = reports[0]
            is_everywhere = len(reports) == self.ranks
            raise SHARED_ERRORS[kind](message if is_everywhere else f"{message} (Seen by {origin}.)")


@contextmanager
def join_ranks(timeout_seconds: float = 0) -> Iterator[Cluster]:
    """Start the default process group, unless the caller has one.

    `timeout_seconds` can only lengthen the start-up time-out.
    """
    device = _claim_device()
    is_ours = not dist.is_initialized()
    timeout = max(START_UP_TIMEOUT, timedelta(seconds=timeout_seconds))
    try:
        if is_ours:
            backend = "nccl" if device.type == "cuda" else "gloo"
            store, rank, ranks = _rendezvous(timeout)
            # The store keeps the addresses of an earlier run's groups, which have the same names.
            store = dist.PrefixStore(f"run-{next(_RUNS)}", store)
            dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=ranks)
        yield Cluster(dist.get_rank(), dist.get_world_size(), device, _host_group(timeout))
        # An error skips this barrier. The other ranks may be stuck in a collective, and the launcher ends
        # them.
        dist.barrier()
    except RuntimeError as error:
        if not is_lost_contact(error):
            raise
        raise TrainingError(
            f"Rank {os.environ.get('RANK', 0)} lost contact with another rank, which died or was stuck "
            "for longer than parallel.timeout_seconds. Repeat the command to resume.\n"
            f"{str(error).splitlines()[0]}"
        ) from error
    if is_ours:
        dist.destroy_process_group()


def sharing_work(timeout_seconds: float = 0) -> AbstractContextManager[None]:
    """Turn on `once_per_host` for a command that all the launcher's ranks run, even before they join."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return nullcontext()
    timeout = max(START_UP_TIMEOUT, timedelta(seconds=timeout_seconds))
    # torchrun's store outlives the ranks that it restarts.
    prefix = f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    return sharing_through(lambda: dist.PrefixStore(prefix, _rendezvous(timeout)[0]))


def _rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The launcher's store, this rank's number and the world size. They are kept for the whole process."""
    # A lone rank needs no port, so any number of them can share a machine.
    if "WORLD_SIZE" not in os.environ:
        return dist.HashStore(), 0, 1
    if not _RENDEZVOUS:
        _RENDEZVOUS.append(next(dist.rendezvous("env://", timeout=timeout)))
        _RENDEZVOUS[0][0].set_timeout(timeout)
    return _RENDEZVOUS[0]


def _host_group(timeout: timedelta) -> dist.ProcessGroup | None:
    if dist.get_backend() == dist.Backend.FAKE:
        return None
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise UserError(
            f"The ranks cannot reach each other over TCP. {summary(error)}.\n"
            "Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts, such as eth0."
        ) from error


def is_lost_contact(error: Exception) -> bool:
    # Gloo raises plain RuntimeErrors, which begin with the place in its source.
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


def neighbours(size: int, stride: int = 1) -> dist.ProcessGroup | None:
    """The group of `size` ranks, `stride` apart, that this one is in. All ranks must ask together."""
    return None if size == 1 else _subgroup(dist.group.WORLD, size, stride)


@cache
def _subgroup(_world: dist.ProcessGroup | None, size: int, stride: int) -> dist.ProcessGroup:
    """Subgroups are cached for each default group, because a process may join several in turn."""
    ranks = torch.arange(dist.get_world_size()).view(-1, size, stride).mT.flatten(0, 1)
    return dist.new_subgroups_by_enumeration(ranks.tolist())[0]


def _claim_device() -> torch.device:
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    # Without this variable, DeepSpeed on a CPU starts `numactl` for every bucket of gradients.
    local_ranks = int(os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if "OMP_NUM_THREADS" not in os.environ:
        # Each rank would otherwise start a thread for every core, and even pinning a batch wakes them all.
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    if uses_gpu():
        if local_rank >= torch.cuda.device_count():
            raise UserError(f"This host has more ranks than GPUs ({torch.cuda.device_count()}). Start fewer.")
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)
    keep_freed_memory()
    return torch.device("cpu")
