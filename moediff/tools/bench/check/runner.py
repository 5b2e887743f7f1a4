"""Running each part in a process of its own, and putting their findings together in one report."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from moediff import __version__
from moediff.console import console, markdown_table
from moediff.distributed.device import processor_name
from moediff.errors import explain_os_errors
from moediff.files import replacing
from moediff.processes import run_isolated
from moediff.tools.bench.check.parts import PARTS

PART_MODULE = "moediff.cli.check_part"
REHEARSAL_RANKS = 2
REHEARSAL_SECONDS = 600


class Outcome(NamedTuple):
    fault: str | None
    seconds: float


@dataclass(frozen=True)
class Check:
    out: Path
    is_rehearsal: bool  # A rehearsal runs on CPU ranks, with small models in the timed parts.
    timeout: float | None = None  # If given, it replaces each part's own time-out.

    @property
    def ranks(self) -> int:
        return REHEARSAL_RANKS if self.is_rehearsal else torch.cuda.device_count()

    def run(self, names: Sequence[str]) -> list[str]:
        """Return the parts that failed. The report is on disk, and up to date, after each part."""
        with explain_os_errors(f"create {self.out}"):
            self.out.mkdir(parents=True, exist_ok=True)
        outcomes: dict[str, Outcome] = {}
        self._write_report(names, outcomes)
        # Jobs that share several GPUs would hold up each other's collectives.
        together = [name for name in names if self.ranks == 1 and not PARTS[name].is_timed]
        for group in filter(None, [together, *([name] for name in names if name not in together)]):
            console.print(f"Running {', '.join(group)}.")
            with ThreadPoolExecutor(len(group)) as pool:
                running = {pool.submit(self._run_part, name): name for name in group}
                for ended in as_completed(running):
                    name = running[ended]
                    outcomes[name] = ended.result()
                    console.print(self._section(name, outcomes[name]))
                    self._write_report(names, outcomes)
        console.print("\n".join([*_summary(names, outcomes), "", f"Report: {self.out / 'report.md'}"]))
        return [name for name in names if outcomes[name].fault]

    def _run_part(self, name: str) -> Outcome:
        part, log, start = PARTS[name], self.out / f"{name}.log", time.monotonic()
        with explain_os_errors(f"write in {self.out}"):
            log.write_bytes(b"")
            findings_file(self.out, name).write_bytes(b"")
        command = [sys.executable, "-m", PART_MODULE, name, str(self.out.resolve())]
        if part.uses_all_gpus and self.ranks > 1:
            command[1:1] = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={self.ranks}"
        environment = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        environment |= {"DS_ACCELERATOR": "cpu"} if self.is_rehearsal else {}
        seconds = self.timeout or (REHEARSAL_SECONDS if self.is_rehearsal else part.seconds)
        fault = run_isolated(command, log, seconds, environment)
        if fault and fault.startswith("==="):  # The end of torchrun's own summary.
            fault = "a rank failed"
        return Outcome(fault, time.monotonic() - start)

    def _section(self, name: str, outcome: Outcome) -> str:
        findings = findings_file(self.out, name).read_text(encoding="utf-8")
        verdict = f"\nThis part FAILS: {outcome.fault}. See {name}.log.\n" if outcome.fault else ""
        return f"## {name}: {PARTS[name].title}\n\n{findings}{verdict}"

    def _write_report(self, names: Sequence[str], outcomes: dict[str, Outcome]) -> None:
        hardware = (
            f"A rehearsal on {self.ranks} CPU ranks, which says nothing about any GPU"
            if self.is_rehearsal
            else f"{self.ranks} × {torch.cuda.get_device_name(0)}"
        )
        versions = f"Python {sys.version.split()[0]}, torch {torch.__version__}, moediff {__version__}"
        lines = ["# GPU check", "", f"{hardware}. Host: {processor_name()}. {versions}.", ""]
        lines += [*_summary(names, outcomes), ""]
        lines += [self._section(name, outcomes[name]) for name in names if name in outcomes]
        with replacing(self.out / "report.md") as draft:
            draft.write_text("\n".join(lines), encoding="utf-8")


def findings_file(out: Path, name: str) -> Path:
    return out / f"{name}.md"


def _summary(names: Sequence[str], outcomes: dict[str, Outcome]) -> list[str]:
    rows = [["Part", "Result", "Seconds"]]
    for name in names:
        if outcome := outcomes.get(name):
            rows.append([name, "FAILS" if outcome.fault else "passes", f"{outcome.seconds:.0f}"])
        else:
            rows.append([name, "not finished", ""])
    return markdown_table(rows)
