"""Every backend on a CPU. conftest.py has Triton interpret its kernels."""

from functools import cache
from importlib.util import find_spec

import pytest
import torch

from moediff.kernels.grouped_mm import FusedCudaBackend
from moediff.kernels.routing import NativeRouting
from moediff.kernels.selection import select_backend
from moediff.kernels.weights import Weights

CPU = torch.device("cpu")
GUARD = 256
# The largest error, over the tensor's largest value: a few roundings in each dtype.
TOLERANCES = {torch.float32: 3e-6, torch.float16: 4e-3, torch.bfloat16: 3e-2}
MLPS = {"gelu": (False, True), "swiglu": (True, False), "swiglu with biases": (True, True)}  # (swiglu, bias)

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


def random_weights(size, width, mlp, stack=()):
    """`mlp` is a key of `MLPS`."""
    swiglu, bias = MLPS[mlp]
    up, down = torch.randn(*stack, (1 + swiglu) * width, size) / 3, torch.randn(*stack, size, width) / 3
    up_bias, down_bias = (torch.randn(matrix.shape[:-1]) if bias else None for matrix in (up, down))
    return Weights(up, up_bias, down, down_bias)


def assert_near(got, want, dtype):
    scale = want.abs().max().item() if want.numel() else 0
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=TOLERANCES[dtype] * scale)


def guarded(tensor):
    """A copy with NaN on both sides, since the interpreter lets a read out of bounds pass."""
    around = tensor.new_full((tensor.numel() + 2 * GUARD,), torch.nan)
    return around[GUARD:-GUARD].view(tensor.shape).copy_(tensor.detach())
