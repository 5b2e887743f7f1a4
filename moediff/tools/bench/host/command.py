"""The measurements of `moediff bench host`, as tables and as JSON."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moediff import __version__
from moediff.console import console, markdown_table
from moediff.distributed.cluster import Cluster
from moediff.distributed.device import hardware_name, processor_name
from moediff.engine.plan import plan_run
from moediff.errors import explain_os_errors
from moediff.files import write_json
from moediff.recipes.denoise.upstream_yaml import load_run_config
from moediff.tools.bench.host.measuring import Measurement, measure, measure_simulated
from moediff.tools.bench.host.thin import ThinRun
from moediff.tools.bench.output import describe

FORMAT_VERSION = 1


@dataclass(frozen=True)
class HostBench:
    """A field that is `None` takes its value from the preset's config, or from the kind of ranks."""

    preset: str
    kernel: str | None
    precision: str | None
    zero_stage: int | None
    expert_parallel: int | None
    keep_gathered: bool
    simulated_ranks: list[int]
    rounds: int

    def thin_run(self, ranks: int, like_gpu: bool) -> ThinRun:
        """The expert-parallel size is lowered to the largest of its divisors that also divides `ranks`."""
        parallel = load_run_config(self.preset).parallel
        split = self.expert_parallel or parallel.expert_parallel
        overrides = (
            f"parallel.zero_stage={parallel.zero_stage if self.zero_stage is None else self.zero_stage}",
            f"parallel.expert_parallel={math.gcd(split, ranks)}",
            f"parallel.keep_gathered={self.keep_gathered}",
        )
        kernel, precision = ("grouped_mm", "bf16") if like_gpu else ("auto", "fp32")
        run = ThinRun(self.preset, self.kernel or kernel, self.precision or precision, overrides)
        config: Any = run.job(ranks).config
        plan_run(config, config.model.moe, ranks)
        return run


def run_host_bench(bench: HostBench, cluster: Cluster, out: Path) -> None:
    """All ranks call this together."""
    real = bench.thin_run(cluster.ranks, cluster.device.type == "cuda")
    simulated = {ranks: bench.thin_run(ranks, like_gpu=True) for ranks in bench.simulated_ranks}
    with cluster.together(), explain_os_errors(f"create {out}"):
        out.mkdir(parents=True, exist_ok=True)
    about = {
        "preset": bench.preset,
        "processor": processor_name(),
        "device": hardware_name(cluster.device),
        "rounds": bench.rounds,
        "torch": torch.__version__,
        "moediff": __version__,
    }
    cases: list[Measurement] = []

    def add(measurement: Measurement) -> None:
        cases.append(measurement)
        console.print(table(measurement))
        content = {"format_version": FORMAT_VERSION, **about, "cases": list(map(_as_json, cases))}
        write_json(out / "host.json", content)

    if cluster.is_main:
        console.print(f"{describe(about)}\n")
    measurement = measure(real, cluster, bench.rounds)
    if cluster.is_main:
        add(measurement)
        for ranks, run in simulated.items():
            add(measure_simulated(run, ranks, bench.rounds))
        console.print(f"Results: {out / 'host.json'}")
    cluster.gather(None)  # The other ranks wait here, on the CPU, where NCCL's watchdog cannot end them.


def table(measurement: Measurement) -> str:
    """A column for the engine, and one for the plain loop."""
    rows = measurement.rows
    counts = [row.counts for row in rows]
    lines = [
        ["In one step", *(row.name for row in rows)],
        ["CPU time of the main thread, ms", *(f"{row.milliseconds:.0f}" for row in rows)],
        ["  over the plain loop's", *(f"{row.milliseconds / rows[-1].milliseconds:.2f}" for row in rows)],
        ["Dispatched operations", *(f"{each.operations:,}" for each in counts)],
        ["Collectives", *(f"{each.collectives.total():,}" for each in counts)],
    ]
    for kind in sorted({kind for each in counts for kind in each.collectives}):
        cells = (f"{each.collectives[kind]} ({each.collective_bytes[kind]:,} bytes)" for each in counts)
        lines.append([f"  {kind}", *cells])
    lines.append(["Waits for the device", *(str(each.waits.total()) for each in counts)])
    for place in sorted({place for each in counts for place in each.waits}):
        lines.append([f"  in {place}", *(str(each.waits[place]) for each in counts)])
    kind = "simulated" if measurement.is_simulated else "real"
    return "\n".join(
        [f"Rank 0 of {measurement.ranks} {kind}: {measurement.layout}", "", *markdown_table(lines), ""]
    )


def _as_json(measurement: Measurement) -> dict[str, object]:
    """`asdict` would rebuild each `Counter` from its pairs, and so count those."""
    rows = [
        {"name": row.name, "milliseconds": row.milliseconds, **vars(row.counts)} for row in measurement.rows
    ]
    return vars(measurement) | {"rows": rows}
