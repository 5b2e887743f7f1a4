"""The device that this process computes on, and its memory."""

import ctypes
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def uses_gpu() -> bool:
    """Users select CPU ranks with `DS_ACCELERATOR=cpu`, as the launcher rewrites `CUDA_VISIBLE_DEVICES`."""
    return os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available()


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if uses_gpu() else torch.device("cpu")


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({torch.backends.cpu.get_cpu_capability()})"


def hardware_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


@contextmanager
def tf32_matmuls(allowed: bool = True) -> Iterator[None]:
    """Let a GPU round the inputs of fp32 matmuls to 10 bits of mantissa."""
    was_allowed = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = was_allowed


def free_memory(device: torch.device, local_ranks: int) -> int:
    """The bytes that this rank can still allocate. CPU ranks divide their host's memory equally."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    return psutil.virtual_memory().available // local_ranks


def total_memory(device: torch.device) -> int:
    """An upper bound on a rank's memory in bytes: all of its host's plus all of its GPU's."""
    on_gpu = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return psutil.virtual_memory().total + on_gpu


def peak_memory(device: torch.device) -> dict[str, int]:
    """The most bytes that this process has held: on the `host`, and on its `gpu` if it has one."""
    peaks = {"host": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
    return peaks | {"gpu": torch.cuda.max_memory_allocated(device)} if device.type == "cuda" else peaks


def keep_freed_memory() -> None:
    """Have glibc keep freed tensors' memory, which each step would otherwise fault in page by page."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(M_MMAP_THRESHOLD, 2**25)  # This is glibc's maximum.
        mallopt(M_TRIM_THRESHOLD, 2**30)
