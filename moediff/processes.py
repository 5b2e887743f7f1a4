"""Running a command in a child process, so that its crash or hang does not affect the caller."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil


def run_isolated(
    command: Sequence[str], log: Path, seconds: float, environment: Mapping[str, str] | None = None
) -> str | None:
    """Append the command's output to `log`. Return why it failed, or `None` if it did not."""
    with log.open("ab") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(environment or {})},
        )
    try:
        status = child.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"it was stopped after {seconds:.0f} s"
    finally:
        if child.poll() is None:
            _kill_tree(child.pid)
            child.wait()
    if status < 0:
        return f"it was ended by {signal.Signals(-status).name}"
    if status > 0:
        lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        return lines[-1].strip().removesuffix(".") if lines else f"it exited with status {status}"
    return None


def _kill_tree(pid: int) -> None:
    """Launchers put their ranks in sessions of their own, so a signal to the process group misses them."""
    root = psutil.Process(pid)
    for process in [*root.children(recursive=True), root]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
