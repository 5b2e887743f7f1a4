"""Compile a source from csrc/ on first use, and register its operators with torch.

This calls the compiler directly. `torch.utils.cpp_extension.load` would need ninja, and waits for ever
on the lock file of a build that was killed.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from moediff.errors import UserError
from moediff.files import bundled_folder, cache_home, replacing

STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"  # One binary serves torch 2.11 and later.
COMMON_FLAGS = ["-std=c++20", "-O3", "-shared", STABLE_ABI]
VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
}


class UnavailableError(Exception):
    """This machine cannot build, load or run a backend. The message says why."""


class Compiler(NamedTuple):
    command: list[str]
    flags: list[str]
    if_missing: str

    @property
    def is_installed(self) -> bool:
        return shutil.which(self.command[0]) is not None


def cpu_compiler() -> Compiler:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    vector_flags = VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    return Compiler(
        command,
        ["-fPIC", "-fopenmp-simd", "-fno-trapping-math", *vector_flags],
        f"there is no C++ compiler named {command[0]} (install g++, or set CXX)",
    )


def cuda_compiler(architecture: int) -> Compiler:
    """The compiler for GPUs of one compute capability, such as 90."""
    home = os.environ.get("CUDA_HOME")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    return Compiler(
        [nvcc],
        ["-x", "cu", f"-arch=sm_{architecture}", "-Xcompiler", "-fPIC"],
        f"there is no {nvcc} (install the CUDA toolkit, or set CUDA_HOME)",
    )


@cache
def load_extension(name: str, cuda_architecture: int | None = None) -> None:
    """Register csrc/<name>.cpp under `torch.ops.moediff_cpu`, or `moediff_cuda` for an architecture."""
    compiler = cpu_compiler() if cuda_architecture is None else cuda_compiler(cuda_architecture)
    source = bundled_folder("csrc") / f"{name}.cpp"
    texts = [file.read_bytes() for file in (source, *sorted(source.parent.glob("*.h")))]
    # Different machines may share one home folder, so the platform is part of the library's name.
    toolkit = cuda_architecture and Path(compiler.command[0]).resolve()
    identity = repr((texts, toolkit, COMMON_FLAGS, compiler.flags, platform.machine(), platform.libc_ver()))
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache_home() / "torch_extensions") / "moediff"
    library = folder / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(library.with_suffix(".lock")):
                if not library.exists():
                    compile_source(compiler, source, library)
        torch.ops.load_library(str(library))
    except (OSError, UserError) as error:
        raise UnavailableError(str(error).rstrip(".")) from error


def compile_source(compiler: Compiler, source: Path, library: Path) -> str:
    """Build `library`, and return the compiler's diagnostics."""
    if not compiler.is_installed:
        raise UnavailableError(compiler.if_missing)
    torch_home = Path(torch.__file__).parent
    torch_flags = [f"-I{torch_home / 'include'}", f"-L{torch_home / 'lib'}", "-ltorch_cpu"]
    with replacing(library) as draft:
        command = [*compiler.command, *COMMON_FLAGS, *compiler.flags, source, *torch_flags, "-o", draft]
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, errors="replace", check=False
        )
        if result.returncode != 0:
            errors = [line for line in result.stderr.splitlines() if "error" in line or "fatal" in line]
            reason = errors[0] if errors else f"exit status {result.returncode}"
            raise UnavailableError(f"{compiler.command[0]} could not compile {source.name}: {reason}")
    return result.stderr
