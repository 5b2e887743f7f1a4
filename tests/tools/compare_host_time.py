"""The host time of this tree beside another's: `python tests/tools/compare_host_time.py OTHER_TREE`.

Make the other with `git archive COMMIT | tar -x -C OTHER_TREE`. It needs no `bench host` of its own.
The cases of a group take turns step by step. docs/3-scale/benchmarks.md has the figures.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

THIS_TREE = Path(__file__).parents[2]
WARMUP_STEPS = 4


class Case(NamedTuple):
    ranks: int
    kernel: str
    precision: str
    zero_stage: int
    expert_parallel: int

    @property
    def is_simulated(self):
        return self.ranks > 2


# Cases that are compared with each other run together. All at once would need too much memory.
GROUPS = [
    [Case(8, "grouped_mm", "bf16", 3, 4), Case(64, "grouped_mm", "bf16", 3, 4)],
    [Case(2, "auto", "fp32", 3, 2)],
    [Case(2, "auto", "fp32", 1, 1)],
]


def give_todays_names():
    """The first release has no `bench host`, and borrows this tree's. Its recipe serves as the job."""
    from moediff.recipes.pretrain.recipe import PretrainRecipe

    from moediff.engine import state

    sys.modules["moediff.engine.saving.state"] = state
    sys.modules["moediff.engine.job"] = SimpleNamespace(TrainingJob=object, job_of=lambda recipe: recipe)
    sys.modules["moediff.recipes.setting_up"] = SimpleNamespace(make_recipe=PretrainRecipe)


def serve(tree, case, environment, overrides, pipe):
    """Take a step whenever asked, and answer with the main thread's CPU time."""
    os.environ.update(environment, DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", LOCAL_SIZE="1")
    sys.path.insert(0, str(tree))
    import moediff.engine
    import moediff.tools.bench

    assert Path(moediff.__file__).is_relative_to(tree)
    moediff.engine.__path__.append(str(THIS_TREE / "moediff/engine"))
    moediff.tools.bench.__path__.append(str(THIS_TREE / "moediff/tools/bench"))
    if not (tree / "moediff/tools/bench/host").exists():
        give_todays_names()
    from moediff.engine.cluster import join_cluster
    from moediff.engine.simulation import simulated_cluster
    from moediff.tools.bench.host.thin import ThinRun, engine_step, first_batches, random_weights

    layout = f"parallel.zero_stage={case.zero_stage}", f"parallel.expert_parallel={case.expert_parallel}"
    with simulated_cluster(case.ranks) if case.is_simulated else join_cluster() as cluster:
        trainer = ThinRun("promoe_xl", case.kernel, case.precision, (*layout, *overrides)).trainer(cluster)
        batches = first_batches(trainer)
        steps = {"engine": engine_step(trainer, batches)}
        if tree == THIS_TREE:
            from moediff.tools.bench.plain_loop import PlainLoop

            plain = PlainLoop(trainer.job, random_weights(trainer.job), cluster, case.precision)
            steps["plain"] = lambda: plain.step(batches[0])
        while name := pipe.recv():
            start = time.thread_time()
            steps[name]()
            pipe.send(1000 * (time.thread_time() - start))


def start(tree, case, overrides):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    context, pipes = multiprocessing.get_context("spawn"), []
    for rank in range(1 if case.is_simulated else case.ranks):
        environment = shared | {"WORLD_SIZE": str(case.ranks), "RANK": str(rank)}
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(tree, case, environment, overrides, theirs), daemon=True).start()
        pipes.append(ours)
    return pipes


def ask(pipes, name):
    for pipe in pipes:
        pipe.send(name)
    if not all(pipe.poll(300) for pipe in pipes):
        raise TimeoutError("A rank has not answered for five minutes.")
    return [pipe.recv() for pipe in pipes][0]  # noqa: RUF015


def compare(cases, arguments):
    turns = {}
    for case in cases:
        # A real run's `auto` finds room on the cards that the presets are meant for.
        ours = start(THIS_TREE, case, ["parallel.keep_gathered=true", *arguments.overrides])
        turns[case, "this"], turns[case, "plain"] = (ours, "engine"), (ours, "plain")
        turns[case, "other"] = start(arguments.other.resolve(), case, []), "engine"
    times = {key: [] for key in turns}
    for _ in range(WARMUP_STEPS + arguments.rounds):
        for key, turn in turns.items():
            times[key].append(ask(*turn))
    for (_, name), (pipes, _) in turns.items():
        for pipe in pipes if name != "plain" else []:
            pipe.send(None)
    for process in multiprocessing.active_children():
        process.join(60)
    for case in cases:
        this, other, plain = (
            statistics.median(times[case, name][WARMUP_STEPS:]) for name in ("this", "other", "plain")
        )
        print(f"{case}: {this:.0f} ms; other {other:.0f} ms ({this / other:.2f}), ", end="")
        print(f"plain loop {plain:.0f} ms ({this / plain:.2f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("overrides", nargs="*", help="config keys for this tree")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--groups", type=int, nargs="+", default=range(len(GROUPS)), help="by position")
    arguments = parser.parse_args()
    for position in arguments.groups:
        compare(GROUPS[position], arguments)


if __name__ == "__main__":
    main()
