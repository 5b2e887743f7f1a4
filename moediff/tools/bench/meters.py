"""Counts that come out the same in every run: bytes, host reads, and the traffic between ranks."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Run = Callable[[], object]

# On a GPU, each of these makes the host wait for a value.
READING_OPERATIONS = {"_local_scalar_dense", "nonzero", "bincount", "masked_select", "_unique2", "equal"}


def tensors_in(values: Any) -> Iterator[Tensor]:
    return (value for value in tree_leaves(values) if isinstance(value, Tensor))


def saved_bytes(forward: Run, module: nn.Module) -> int:
    """The size of all storage that `forward` saves for backward, other than `module`'s weights."""
    saved = {}

    def record(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()  # An output that held on to its own graph would never be freed.

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    weights = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


class PeakMemory(TorchDispatchMode):
    """The most bytes alive at once in the tensors that were made while this mode was active."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        inputs = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            if not tensor.is_meta and id(storage) not in inputs and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def peak_bytes(run: Run, device: torch.device) -> int:
    """The peak memory of `run`, beyond what was allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with PeakMemory() as memory:
        run()
    return memory.peak


def reads_device(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of a torch operator would make the host wait on a GPU."""
    name = operation.__name__.partition(".")[0]
    if name.startswith(("index", "_index_put")) and isinstance(args[1], list | tuple):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in READING_OPERATIONS


class _Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += reads_device(operation, args, kwargs or {})
        return operation(*args, **(kwargs or {}))


def host_reads(run: Run, device: torch.device) -> int:
    """How often `run` waits for the device. On a CPU, how often it calls something that would."""
    if device.type == "cuda":
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught or [])
    reads, tolist = _Reads(), Tensor.tolist

    def counting(tensor: Tensor) -> Any:  # On a CPU, `tolist` bypasses the dispatcher.
        reads.count += 1
        return tolist(tensor)

    with reads, patch.object(Tensor, "tolist", counting):
        run()
    return reads.count


def all_to_alls_of(run: Run) -> Run | None:
    """A function that repeats the all-to-alls in `run` and nothing else, if there are any."""
    exchange: Callable[..., Any] = dist.all_to_all_single
    calls = []

    def recording(output: Tensor, input: Tensor, *splits: Any, **keywords: Any) -> Any:
        keywords_to_repeat = keywords | {"async_op": False}
        calls.append(((torch.empty_like(output), torch.zeros_like(input), *splits), keywords_to_repeat))
        return exchange(output, input, *splits, **keywords)

    with patch.object(dist, "all_to_all_single", recording):
        run()

    def repeat() -> None:
        for arguments, keywords in calls:
            exchange(*arguments, **keywords)

    return repeat if calls else None
