"""The back ends that `moediff bench check` has passed on each kind of card.

A fault in our own GPU kernels could hang a job or spoil its CUDA context, which no trial at start-up
would survive. So `auto` tries them only on cards where the check has gone well.
"""

import hashlib
import json
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from moediff.errors import explain_os_errors
from moediff.files import bundled_folder, cache_home, write_json

NEED_APPROVAL = ("fused_cuda", "triton")


def approved(card: str) -> list[str]:
    try:
        passed = json.loads(_record(card).read_bytes())["passed"]
        return [name for name in NEED_APPROVAL if name in passed]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def approve(card: str, passed: Iterable[str]) -> Path:
    """Replaces what an earlier check found."""
    path = _record(card)
    with explain_os_errors(f"create {path.parent}"):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format_version": 1, **_identity(card), "passed": list(passed)})
    return path


def _identity(card: str) -> dict[str, str]:
    """Another version of the kernels or of their compiler needs a check of its own."""
    triton = next((found.version for found in metadata.distributions(name="triton")), "none")
    sources = [*Path(__file__).with_name("triton").glob("*.py"), *bundled_folder("csrc").glob("*.*")]
    kernels = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources))).hexdigest()
    return {"card": card, "kernels": kernels, "triton": triton}


def _record(card: str) -> Path:
    digest = hashlib.sha256(json.dumps(_identity(card)).encode()).hexdigest()[:16]
    return cache_home() / "moediff" / "gpu-checks" / f"{digest}.json"
