"""Finding and loading the backend that `model.kernel` names."""

import logging
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from moediff.errors import UserError, summary
from moediff.kernels.backend import BACKENDS, Backend
from moediff.kernels.extension import UnavailableError
from moediff.kernels.fused_cpu import FusedCpuBackend
from moediff.kernels.grouped_mm import FusedCudaBackend, GroupedMmBackend
from moediff.kernels.megablocks import MegaBlocksBackend
from moediff.kernels.routing import NativeRouting, TorchRouting

logger = logging.getLogger(__name__)

FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class KernelModule(nn.Module):
    """A module that leaves its arithmetic to a backend."""

    kernel = "auto"

    def backend(self, x: Tensor) -> Backend:
        return BACKENDS[_backend_name(self.kernel, x.device, x.dtype)]


def use_kernel(model: nn.Module, name: str) -> None:
    for module in model.modules():
        if isinstance(module, KernelModule):
            module.kernel = name


# torch.compile cannot trace the loading of a backend, but can treat its name as a constant.
@torch.compiler.assume_constant_result
def _backend_name(kernel: str, device: torch.device, dtype: torch.dtype) -> str:
    return select_backend(kernel, device, dtype).name


def select_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """The backend for this device and dtype. Only `auto` falls back; a named backend works or raises."""
    if name == "auto":
        return load_backend(_default_name(device) if dtype in FUSED_DTYPES else "reference", device)
    if name != "reference" and dtype not in FUSED_DTYPES:
        raise UserError(f"model.kernel={name} does not compute in {dtype}. Use auto or reference.")
    try:
        return load_backend(name, device)
    except UnavailableError as error:
        raise UserError(f"model.kernel={name} is not available: {error}.\nUse auto or grouped_mm.") from error


@cache
def load_backend(name: str, device: torch.device) -> Backend:
    """Raises `UnavailableError` if this machine lacks something that it needs."""
    return LOADERS[name](device)


@cache
def _default_name(device: torch.device) -> str:
    if device.type != "cpu":
        return "grouped_mm"
    try:
        return load_backend("fused_cpu", device).name
    except UnavailableError as error:
        logger.warning("Using the slower grouped_mm backend, as fused_cpu is not available: %s.", error)
        return "grouped_mm"


def _fused_cpu(device: torch.device) -> Backend:
    require_device(device, "cpu")
    return FusedCpuBackend()


def _fused_cuda(device: torch.device) -> Backend:
    require_device(device, "cuda")
    return FusedCudaBackend(NativeRouting(device))


def _triton(device: torch.device) -> Backend:
    require_triton(device)
    from moediff.kernels.triton.backend import TritonBackend

    try:
        return TritonBackend(NativeRouting(device))
    except UnavailableError as error:
        logger.warning("The triton backend sorts tokens with torch's slower operations: %s.", error)
        return TritonBackend(TorchRouting())


def _megablocks(device: torch.device) -> Backend:
    require_triton(device)
    require_package("megablocks", "launch/install_megablocks.sh installs it")
    require_package("stk", "it comes as stanford-stk")
    try:
        return MegaBlocksBackend()
    except Exception as error:  # Most often its extension was built for another torch.
        raise UnavailableError(f"megablocks cannot be imported. {summary(error)}") from error


def require_package(package: str, hint: str) -> None:
    if find_spec(package) is None:
        raise UnavailableError(f"the package {package} is not installed ({hint})")


def require_triton(device: torch.device) -> None:
    if os.environ.get("TRITON_INTERPRET") != "1":  # Triton's own switch for running kernels on a CPU.
        require_device(device, "cuda")
    require_package("triton", "it comes with torch's CUDA builds")


def require_device(device: torch.device, needed: str) -> None:
    if device.type != needed:
        raise UnavailableError(f"it runs on {needed}, not on {device.type}")


LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "reference": lambda _: Backend(),
    "fused_cpu": _fused_cpu,
    "grouped_mm": lambda _: GroupedMmBackend(TorchRouting()),
    "fused_cuda": _fused_cuda,
    "triton": _triton,
    "megablocks": _megablocks,
}
