"""Every backend on a CPU. conftest.py has Triton interpret its kernels."""

from functools import cache
from importlib.util import find_spec

import pytest
import torch

from moediff.kernels.grouped_mm import FusedCudaBackend
from moediff.kernels.routing import NativeRouting
from moediff.kernels.selection import select_backend

CPU = torch.device("cpu")
GUARD = 256

needs_megablocks = pytest.mark.skipif(find_spec("megablocks") is None, reason="`make megablocks` installs it")


def fused_names():
    return [
        "fused_cpu",
        "grouped_mm",
        "fused_cuda",
        "triton",
        pytest.param("megablocks", marks=needs_megablocks),
    ]


@cache
def backend(name):
    if name == "fused_cuda":  # Its routing source, compiled for the CPU.
        return FusedCudaBackend(NativeRouting(CPU))
    loaded = select_backend(name, CPU, torch.float32)
    if name == "megablocks":
        from megablocks.backend import kernels

        del kernels._padded_copy.configs[1:]  # Choosing among several would need a GPU.
    return loaded


def guarded(tensor):
    """A copy with NaN on both sides, since the interpreter lets a read out of bounds pass."""
    around = tensor.new_full((tensor.numel() + 2 * GUARD,), torch.nan)
    return around[GUARD:-GUARD].view(tensor.shape).copy_(tensor.detach())
