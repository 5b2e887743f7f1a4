"""Checking one backend on edge cases, in a child process that may crash or hang."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moediff.kernels.selection import load_backend
from moediff.kernels.trial import Rotation, Routed, Trial, awkward_experts
from moediff.kernels.weights import MlpShape
from moediff.processes import run_isolated

MODERN = "the modern block"  # SwiGLU with biases, RMSNorm, QK-norm and RoPE.
REPEATS = 3
TIMEOUT_SECONDS = 300  # Nearly all of a check's time goes to compiling.


class Size(NamedTuple):
    samples: int
    length: int
    hidden_size: int
    width: int
    experts: int


Case = tuple[str, Size, Tensor]  # A title, the shapes, and each token's experts.

# Widths in multiples of 16 get the pipelined kernels that training uses, and others get plainer ones.
SMALL_SIZES = [Size(3, 119, 144, 208, 5), Size(3, 119, 136, 200, 5)]
# Each combination is compiled separately. XL's heads have 72 features, and the other presets' have 64.
ROTATIONS = [
    Rotation(heads=3, head_dim=72, has_gains=True, has_angles=True),
    Rotation(heads=2, head_dim=64, has_gains=False, has_angles=True),
    Rotation(heads=2, head_dim=64, has_gains=True, has_angles=False),
]


def awkward_cases(sizes: Sequence[Size]) -> list[Case]:
    return [
        (f"{name} at width {size.width}", size, expert)
        for size in sizes
        for name, expert in awkward_experts(size.samples * size.length, size.experts).items()
    ]


def trials(cases: Sequence[Case], device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Trial]]:
    """The modern block's own operations do not depend on the routing, so it gets one case of each size."""
    sizes_seen = set()
    for name, size, expert in cases:
        for block in ["GELU", "SwiGLU"] if size in sizes_seen else ["GELU", "SwiGLU", MODERN]:
            is_modern = block == MODERN
            shape = MlpShape(size.hidden_size, size.width, swiglu=block != "GELU", bias=block != "SwiGLU")
            routed = Routed(shape, size.experts, expert, has_unconditional=True, exchanges=True)
            stream, rotations = (size.samples, size.length, size.hidden_size), ROTATIONS if is_modern else []
            yield (
                f"{name}, {block}, {dtype}",
                Trial(stream, [shape], routed, device, dtype, is_modern, rotations),
            )
        sizes_seen.add(size)


def fault_in_child(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Check the backend `name` in a child process. Return what is wrong with it, or `None`."""
    command = [sys.executable, "-m", __name__, name, str(device), str(dtype).removeprefix("torch.")]
    with tempfile.TemporaryDirectory() as folder:
        return run_isolated(command, Path(folder) / "output", TIMEOUT_SECONDS)


def _check(name: str, device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = load_backend(name, device)
    for title, trial in trials(awkward_cases(SMALL_SIZES[:1]), device, dtype):
        if fault := trial.fault(backend, REPEATS - 1):
            sys.exit(f"{title}: {fault}")


if __name__ == "__main__":
    _check(sys.argv[1], torch.device(sys.argv[2]), getattr(torch, sys.argv[3]))
