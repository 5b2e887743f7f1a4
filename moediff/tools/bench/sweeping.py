"""`moediff bench experts` and `step`."""

from collections.abc import Iterator
from pathlib import Path

from moediff.console import console
from moediff.errors import UserError, explain_os_errors, is_out_of_memory
from moediff.tools.bench import output
from moediff.tools.bench.cases import Sweep
from moediff.tools.bench.measuring import Bench, Result


def run_sweep(bench: Bench, sweep: Sweep, out: Path) -> Iterator[Result]:
    """Print each case as it ends, and bring the files in `out` up to date, so that a failure loses none."""
    cluster, results = bench.cluster, []
    about = {"target": sweep.target, "preset": sweep.preset, **output.conditions(bench)}
    with cluster.together(), explain_os_errors(f"create {out}"):
        if cluster.is_main:
            out.mkdir(parents=True, exist_ok=True)
            console.print(f"{output.describe(about)}\n")
    for case in sweep.cases(cluster.ranks):
        try:
            results.append(bench.measure(sweep.target, case))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"Out of memory in the case {output.describe(case.settings())}.") from None
        with cluster.together():
            if cluster.is_main:
                console.print(output.table(results[-1]))
                output.write(out / sweep.target, about, results)
        yield results[-1]
