"""The engine's step beside the plain loop's, on the ranks at hand or on simulated ones."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from moediff.distributed.cluster import Cluster
from moediff.engine.simulation import simulated_cluster
from moediff.tools.bench.host.counts import StepCounts, count_step
from moediff.tools.bench.host.thin import ThinRun, engine_step, first_batches, random_weights
from moediff.tools.bench.plain_loop import PlainLoop

ENGINE, PLAIN = "moediff", "plain DDP loop"
WARMUP_STEPS = 4  # ZeRO-3 prefetches from its third step on.


@dataclass(frozen=True)
class Row:
    name: str
    milliseconds: float  # The median of the main thread's CPU time.
    counts: StepCounts


@dataclass(frozen=True)
class Measurement:
    ranks: int
    is_simulated: bool
    layout: str
    rows: list[Row]


def measure(run: ThinRun, cluster: Cluster, rounds: int, is_simulated: bool = False) -> Measurement:
    """All ranks call this together."""
    torch.set_num_threads(1)
    trainer = run.trainer(cluster)
    batches = first_batches(trainer)
    plain = PlainLoop(trainer.job, random_weights(trainer.job), cluster, run.precision)
    whole_batch = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    steps = {ENGINE: engine_step(trainer, batches), PLAIN: lambda: plain.step(whole_batch)}
    # On a GPU, backward would otherwise run on another thread, whose CPU time is not measured.
    with torch.autograd.set_multithreading_enabled(False):
        times = cpu_milliseconds(steps, rounds)
        rows = [Row(name, times[name], count_step(step)) for name, step in steps.items()]
    parallel = trainer.config.parallel
    layout = f"ZeRO-{parallel.zero_stage}, EP {parallel.expert_parallel}, {run.precision}, "
    layout += run.backend_name(cluster.device)
    if parallel.zero_stage == 3:
        layout += ", weights kept gathered" if trainer.model.keeps_gathered else ", weights gathered twice"
    return Measurement(cluster.ranks, is_simulated, layout, rows)


def cpu_milliseconds(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The steps take turns, so that a machine's changing speed favours none of them."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(WARMUP_STEPS + rounds):
        for name, step in steps.items():
            start = time.thread_time()
            step()
            times[name].append(1000 * (time.thread_time() - start))
    return {name: statistics.median(values[WARMUP_STEPS:]) for name, values in times.items()}


def measure_simulated(run: ThinRun, ranks: int, rounds: int) -> Measurement:
    """Measure in a new process, because DeepSpeed keeps its process groups in globals."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_as_rank_0, run, ranks, rounds).result()


def _as_rank_0(run: ThinRun, ranks: int, rounds: int) -> Measurement:
    with simulated_cluster(ranks) as cluster:
        return measure(run, cluster, rounds, is_simulated=True)
