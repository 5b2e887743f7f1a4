"""Running one case: every contender and the floor, in the same interleaved rounds."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from moediff.distributed.cluster import Cluster
from moediff.errors import UserError, is_out_of_memory, summary
from moediff.kernels.extension import UnavailableError
from moediff.kernels.names import BACKEND_NAMES
from moediff.kernels.selection import load_backend
from moediff.kernels.timing import time_interleaved
from moediff.kernels.trial import TOLERANCES, relative_error
from moediff.tools.bench import meters
from moediff.tools.bench.cases import PEERS, Case, Target
from moediff.tools.bench.floor import Floor
from moediff.tools.bench.peers import peer_contender
from moediff.tools.bench.workloads import Contender, LayerWorkload, StepWorkload

FLOOR, DENSE, ALL_TO_ALL = "matmul floor", ", no experts", ", all-to-all"


@dataclass
class Row:
    """Times are the slowest rank's, and counts the highest rank's. Rates are for one rank."""

    name: str
    milliseconds: float  # The median over the rounds.
    spread: float  # The interquartile range divided by the median.
    tokens_per_second: float
    tflops: float  # The floor's FLOPs divided by this row's time.
    over_floor: float
    over_dense: float | None = None
    saved_bytes: int | None = None
    peak_bytes: int | None = None
    host_reads: int | None = None
    all_to_all_share: float | None = None


@dataclass
class Result:
    settings: dict[str, Any]
    imbalance: float | None = None
    rows: list[Row] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # The reason, by the contender's name.
    faulty: list[str] = field(default_factory=list)  # Those left out because they failed.


@dataclass(frozen=True)
class Bench:
    """All ranks measure together."""

    cluster: Cluster
    dtype: torch.dtype
    rounds: int
    names: list[str]  # Contenders that must all work. If it is empty, all that work here take part.
    compiled: bool = False
    barred: frozenset[str] = frozenset()  # Backends that have failed the check.

    def measure(self, target: Target, case: Case) -> Result:
        result = Result(case.settings())
        contenders, floor = (self._layers if target == "experts" else self._steps)(case, result)

        runs: dict[str, meters.Run] = {FLOOR: floor.run} | {
            name: each.run for name, each in contenders.items()
        }
        if case.expert_parallel > 1:
            for name, contender in contenders.items():
                if (transfers := meters.all_to_alls_of(contender.run)) is not None:
                    runs[name + ALL_TO_ALL] = transfers
        ranks = self.cluster.gather(time_interleaved(runs, self.rounds, self.cluster.device, dist.barrier))
        quartiles = {
            name: statistics.quantiles(
                map(max, zip(*(rank[name] for rank in ranks), strict=True)), method="inclusive"
            )
            for name in runs
        }
        medians = {name: median for name, (_, median, _) in quartiles.items()}

        for name in (FLOOR, *contenders):
            low, median, high = quartiles[name]
            rates = 1000 * case.tokens / median, floor.flops / median / 1e9
            row = Row(name, median, (high - low) / median, *rates, median / medians[FLOOR])
            if name + DENSE in medians:
                row.over_dense = median / medians[name + DENSE]
            if name + ALL_TO_ALL in medians:
                row.all_to_all_share = medians[name + ALL_TO_ALL] / median
            if name in contenders:
                self._add_counts(row, contenders[name])
            result.rows.append(row)
        return result

    def _layers(self, case: Case, result: Result) -> tuple[dict[str, Contender], Floor]:
        workload = LayerWorkload(case, self.cluster, self.dtype)
        result.imbalance = max(self.cluster.gather(workload.imbalance()))
        wanted = workload.contender("reference").forward()[0].detach()

        def make(name: str) -> Contender:
            return peer_contender(name, workload) if name in PEERS else self._own(name, workload.contender)

        def fault(name: str, contender: Contender) -> str | None:
            error = relative_error(contender.forward()[0].detach(), wanted)
            # DeepSpeed's layer has its own router, and so its own output.
            return (
                f"its output is off by {error:.2g}"
                if name != "deepspeed" and error > TOLERANCES[self.dtype]
                else None
            )

        return self._admit([*BACKEND_NAMES, *PEERS], make, fault, result), workload.floor_of(workload.layer)

    def _steps(self, case: Case, result: Result) -> tuple[dict[str, Contender], Floor]:
        # Each backend needs graphs of its own, and past its limit torch.compile would run eagerly.
        torch.compiler.reset()
        torch._dynamo.config.recompile_limit = 8 * len(BACKEND_NAMES)
        workload = StepWorkload(case, self.cluster, self.dtype, self.compiled)
        dense = workload.build(case.model.model_copy(update={"moe": None}))
        admitted = self._admit(
            list(BACKEND_NAMES), partial(self._own, make=workload.contender), lambda *_: None, result
        )

        contenders: dict[str, Contender] = {}
        for name, contender in admitted.items():
            contenders |= {name: contender, name + DENSE: workload.contender(name, dense)}
        return contenders, workload.floor_of(workload.model)

    def _own(self, name: str, make: Callable[[str], Contender]) -> Contender:
        if name in self.barred:
            raise UnavailableError("it failed the check")
        load_backend(name, self.cluster.device)
        return make(name)

    def _admit(
        self,
        known: list[str],
        make: Callable[[str], Contender],
        fault: Callable[[str, Contender], str | None],
        result: Result,
    ) -> dict[str, Contender]:
        """The contenders that run on every rank. One that fails does not stop the others."""
        contenders = {}
        for name in self.names or known:
            reason = None
            try:
                contender = make(name)
            except Exception as error:  # A peer that is installed may still fail to import.
                reason = str(error) if isinstance(error, UnavailableError) else summary(error)
            if not (reasons := self.cluster.gather(reason)):
                try:
                    contender.run()
                    reason = fault(name, contender)
                except Exception as error:
                    # With split experts, the other ranks are waiting in an all-to-all.
                    if result.settings["expert_parallel"] > 1 or is_out_of_memory(error):
                        raise
                    reason = summary(error)
                if reasons := self.cluster.gather(reason):
                    result.faulty.append(name)
            if not reasons:
                contenders[name] = contender
            elif self.names:
                raise UserError(
                    f"Cannot measure {name}: {reasons[0].rstrip('.')}.\nLeave it out of --kernels."
                )
            else:
                result.left_out[name] = reasons[0]
        return contenders

    def _add_counts(self, row: Row, contender: Contender) -> None:
        device, gather = self.cluster.device, self.cluster.gather
        row.saved_bytes = max(gather(meters.saved_bytes(contender.forward, contender.module)))
        if device.type == "cuda" or not self.compiled:  # The meters for CPUs cannot see into compiled code.
            row.peak_bytes = max(gather(meters.peak_bytes(contender.run, device)))
            row.host_reads = max(gather(meters.host_reads(contender.run, device)))
