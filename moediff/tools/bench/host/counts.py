"""What a step asks of the host, in counts that are the same on every machine."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import moediff
from moediff.tools.bench.meters import reads_device, tensors_in

PACKAGE = Path(moediff.__file__).parent
DEEPSPEED = "DeepSpeed"

# Part of an operator's name → what users call that collective.
COLLECTIVES = {
    "allgather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "allreduce": "all-reduce",
}


@dataclass
class StepCounts:
    operations: int = 0
    collectives: Counter[str] = field(default_factory=Counter)
    collective_bytes: Counter[str] = field(default_factory=Counter)  # Summed over each call's largest buffer.
    waits: Counter[str] = field(default_factory=Counter)  # By moediff's source file, or `DEEPSPEED`.


class _Counting(TorchDispatchMode):
    def __init__(self, counts: StepCounts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        counts, name = self.counts, operation.__name__
        counts.operations += 1
        if operation.namespace == "c10d":
            kind = next((kind for part, kind in COLLECTIVES.items() if part in name), name)
            counts.collectives[kind] += 1
            counts.collective_bytes[kind] += max(tensor.nbytes for tensor in tensors_in(args))
        elif reads_device(operation, args, kwargs or {}):
            counts.waits[_caller()] += 1
        return operation(*args, **(kwargs or {}))


def count_step(step: Callable[[], object]) -> StepCounts:
    """A wait is a call that would stop the host on a GPU: a read of a value, or a blocking upload."""
    counts, tolist, tensor = StepCounts(), Tensor.tolist, torch.tensor

    # On a CPU, `tolist` and `torch.tensor` bypass the dispatcher, so they are patched.
    def counted_tolist(values: Tensor) -> Any:
        counts.waits[_caller()] += 1
        return tolist(values)

    def counted_tensor(*arguments: Any, **options: Any) -> Tensor:
        if options.get("device") is not None:
            counts.waits[_caller()] += 1
        return tensor(*arguments, **options)

    with (
        _Counting(counts),
        patch.object(Tensor, "tolist", counted_tolist),
        patch.object(torch, "tensor", counted_tensor),
    ):
        step()
    return counts


def _caller() -> str:
    """The innermost caller on the stack, other than torch and this file."""
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        path = Path(frame.f_code.co_filename)
        if frame.f_globals.get("__name__", "").startswith("deepspeed."):
            return DEEPSPEED
        if path.is_relative_to(PACKAGE) and path != Path(__file__):
            return str(path.relative_to(PACKAGE))
    return "elsewhere"
