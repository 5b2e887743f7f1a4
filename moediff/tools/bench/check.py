"""`moediff bench check`: every back end against the reference in real bf16, then the benchmarks."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from moediff.console import console
from moediff.distributed.cluster import Cluster
from moediff.distributed.device import hardware_name
from moediff.errors import UserError, explain_os_errors
from moediff.files import replacing
from moediff.kernels.approval import NEED_APPROVAL, record_faults
from moediff.kernels.extension import UnavailableError
from moediff.kernels.names import BACKEND_NAMES
from moediff.kernels.selection import load_backend
from moediff.kernels.self_check import REPEATS, SMALL_SIZES, Size, awkward_cases, trials
from moediff.kernels.trial import TOLERANCES, Trial, random_experts
from moediff.tools.bench import output
from moediff.tools.bench.cases import Sweep
from moediff.tools.bench.measuring import Bench
from moediff.tools.bench.sweeping import run_sweep

ROUNDS = 21


class Programme(NamedTuple):
    small: list[Size]  # For the awkward cases.
    typical: Size
    dtypes: list[torch.dtype]
    sweeps: list[Sweep]


_XL = Sweep("experts", "promoe_xl", [16_384], [], [], [], [], [])
FULL = Programme(
    small=SMALL_SIZES,
    typical=Size(64, 256, 1152, 2304, 12),
    dtypes=list(TOLERANCES),
    sweeps=[
        replace(_XL, routers=["promoe_tc", "token_choice", "expert_choice", "diffmoe", "promoe_ec"]),
        replace(_XL, target="step", tokens=[8192]),  # The reference's activations must fit in 80 GB.
    ],
)


def run_check(cluster: Cluster, out: Path, programme: Programme = FULL) -> list[str]:
    """Write the report to `out`, record which back ends passed, and return those that failed."""
    device, card = cluster.device, hardware_name(cluster.device)
    bench = Bench(cluster, torch.bfloat16, ROUNDS, [])
    report = _Report(out / "report.md")
    report.add(f"# Kernel check\n\n{output.describe(output.conditions(bench))}\n\n## Against the reference\n")
    for dtype in programme.dtypes:  # A check that crashes must leave no earlier approval standing.
        record_faults(card, dtype, dict.fromkeys(NEED_APPROVAL, "`moediff bench check` did not finish"))

    backends = {}
    for name in BACKEND_NAMES[1:]:
        try:
            backends[name] = load_backend(name, device)
        except UnavailableError as error:
            report.add(f"- {name} is not available: {error}.")
    failed, count = set(), 0
    for title, trial in _trials(programme, device):
        count += 1
        for name, backend in backends.items():
            if fault := trial.fault(backend, REPEATS - 1):
                failed.add(name)
                report.add(f"- {name} FAILS {title}: {fault}.")
    passed = [name for name in backends if name not in failed]
    for name in passed:
        report.add(f"- {name} passes all {count} trials, with the same bits in {REPEATS} runs of each.")
    report.add("")

    for sweep in programme.sweeps:
        report.add(f"## {sweep.preset}: {sweep.target}\n\n![]({sweep.target}.png)\n", is_shown=False)
        try:
            for result in run_sweep(replace(bench, barred=frozenset(failed)), sweep, out):
                report.add(output.table(result), is_shown=False)
                failed |= backends.keys() & result.faulty
        except UserError as error:  # A card too small for a benchmark can still be right.
            report.add(f"Not finished. {error}\n")
    faults = {name: f"{report.path} has the details" if name in failed else None for name in backends}
    for dtype in programme.dtypes:
        record = record_faults(card, dtype, faults)
    report.add(f"Recorded for `model.kernel=auto` in {record}.")
    console.print(f"Report: {report.path}")
    return sorted(failed)


class _Report:
    """On disk after every line, since a faulty kernel can end the process."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, ""
        with explain_os_errors(f"create {path.parent}"):
            path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, line: str, is_shown: bool = True) -> None:
        if is_shown:
            console.print(line)
        self.text += f"{line}\n"
        with replacing(self.path) as draft:
            draft.write_text(self.text, encoding="utf-8")


def _trials(programme: Programme, device: torch.device) -> Iterator[tuple[str, Trial]]:
    typical = programme.typical
    cases = awkward_cases(programme.small)
    for name, by_expert in ("token choice", False), ("expert choice", True):
        expert = random_experts(typical.samples * typical.length, typical.experts, 1, by_expert)
        cases.append((f"{name} at full size", typical, expert))
    for dtype in programme.dtypes:
        yield from trials(cases, device, dtype)
