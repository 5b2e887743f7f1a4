"""Cached results of checking our own GPU kernels, for each kind of card and each precision.

A faulty kernel could hang a job or corrupt its CUDA context, so it cannot be tested inside the job.
`model.kernel=auto` therefore considers these backends only after they pass a check in another process.
"""

import hashlib
import json
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import torch

from moediff.errors import explain_os_errors
from moediff.files import bundled_folder, cache_home, write_json

NEED_APPROVAL = ("fused_cuda", "triton")


def recorded_faults(card: str, dtype: torch.dtype) -> dict[str, str | None]:
    """Each checked backend's fault, or `None` if it passed. Backends that were not checked are absent."""
    try:
        faults = json.loads(_record(card, dtype).read_bytes())["faults"]
        return {name: faults[name] for name in NEED_APPROVAL if name in faults}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def record_faults(card: str, dtype: torch.dtype, faults: Mapping[str, str | None]) -> Path:
    """Replace what an earlier check found, and return the folder of all such records."""
    path = _record(card, dtype)
    with explain_os_errors(f"create {path.parent}"):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format_version": 2, **_identity(card, dtype), "faults": dict(faults)})
    return path.parent


def _identity(card: str, dtype: torch.dtype) -> dict[str, str]:
    """The key of a record. A change in the kernels or in their compiler requires a new check."""
    triton = next((found.version for found in metadata.distributions(name="triton")), "none")
    sources = [*Path(__file__).with_name("triton").glob("*.py"), *bundled_folder("csrc").glob("*.*")]
    kernels = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources))).hexdigest()
    return {"card": card, "dtype": str(dtype), "kernels": kernels, "triton": triton}


def _record(card: str, dtype: torch.dtype) -> Path:
    digest = hashlib.sha256(json.dumps(_identity(card, dtype)).encode()).hexdigest()[:16]
    return cache_home() / "moediff" / "gpu-checks" / f"{digest}.json"
