"""Time an MoE layer, a whole step or the host's share of one, or check moediff on a GPU."""

import argparse
import os
from contextlib import nullcontext

from moediff.cli.arguments import add_local_rank, at_least
from moediff.config.limits import MAX_INTEGER
from moediff.console import console
from moediff.errors import TrainingError, UserError
from moediff.files import user_path
from moediff.kernels.names import BACKEND_NAMES
from moediff.models.presets import PRESETS
from moediff.moe.config import ROUTERS
from moediff.tools.bench.cases import PEERS, Sweep
from moediff.tools.bench.check.parts import PARTS
from moediff.tools.bench.results_folder import holding_results

MAX_SKEW = 10
MAX_SIMULATED_RANKS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets = parser.add_subparsers(dest="target", required=True)

    def add_target(name: str, text: str) -> argparse.ArgumentParser:
        target = targets.add_parser(name, help=text, description=text)
        target.add_argument(
            "--out", type=user_path, default="runs/bench", metavar="DIR", help="default: runs/bench"
        )
        add_local_rank(target)
        return target

    experts = add_target(
        "experts", "Time one MoE layer, against its bare matmuls and other projects' layers."
    )
    _add_sweep(experts, [*BACKEND_NAMES, *PEERS]).add_argument(
        "--skew",
        nargs="+",
        type=_skew,
        default=[],
        help="expert n is chosen in proportion to n^-SKEW; default: 0",
    )
    experts.set_defaults(depth=None, compile=False)

    step = add_target(
        "step", "Time the whole model forward and backward, against the same model without experts."
    )
    _add_sweep(step, list(BACKEND_NAMES))
    step.add_argument("--depth", type=at_least(2), help="default: the preset's")
    step.add_argument(
        "--compile", action="store_true", help="as train.compile does, for all but the reference"
    )
    step.set_defaults(skew=[])

    _add_host(add_target("host", "Measure what a training step costs the CPU, beside a plain DDP loop."))
    check = add_target(
        "check", "Check kernels, training and sampling on this node's GPUs, and write a report."
    )
    check.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    check.add_argument(
        "--timeout", type=at_least(1), metavar="SECONDS", help="for each part; default: the part's own"
    )
    check.add_argument("--rehearse", action="store_true", help="on two CPU ranks, with small models")


def _add_host(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=list(PRESETS), default="promoe_xl", help="default: promoe_xl")
    parser.add_argument(
        "--simulate",
        nargs="*",
        type=_simulated_ranks,
        default=[8, 16, 64],
        metavar="RANKS",
        help="also run as rank 0 of jobs of these sizes; default: 8 16 64",
    )
    parser.add_argument("--zero-stage", type=int, choices=range(4), help="default: the preset's")
    parser.add_argument(
        "--expert-parallel",
        type=at_least(1),
        metavar="N",
        help="as far as ranks allow; default: the preset's",
    )
    parser.add_argument(
        "--keep-gathered", action=argparse.BooleanOptionalAction, default=True, help="default: keep"
    )
    parser.add_argument(
        "--kernel", choices=BACKEND_NAMES, help="default: grouped_mm, but a CPU's own on real CPU ranks"
    )
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], help="default: bf16, but fp32 on real CPU ranks"
    )
    parser.add_argument("--rounds", type=at_least(3), default=21, help="default: 21")


def _simulated_ranks(text: str) -> int:
    if not (text.isdecimal() and 2 <= int(text) <= MAX_SIMULATED_RANKS):
        raise argparse.ArgumentTypeError(f"must be a number from 2 to {MAX_SIMULATED_RANKS}, not {text}")
    return int(text)


def _add_sweep(parser: argparse.ArgumentParser, contenders: list[str]) -> argparse._ArgumentGroup:
    with_experts = [name for name, preset in PRESETS.items() if "moe" in preset]
    parser.add_argument("--preset", choices=with_experts, default="promoe_s", help="default: promoe_s")
    parser.add_argument(
        "--kernels", nargs="+", choices=contenders, default=[], help="default: all that work here"
    )
    parser.add_argument(
        "--precision", choices=["fp32", "bf16", "fp16"], help="default: bf16 on a GPU, else fp32"
    )
    parser.add_argument("--rounds", type=at_least(3), default=21, help="default: 21")
    swept = parser.add_argument_group("settings that take several values; every combination is measured")
    swept.add_argument("--router", nargs="+", choices=ROUTERS, default=[], help="default: the preset's")
    for flag, default, text in [
        ("--experts", [], "routed experts; default: the router's"),
        ("--width", [], "hidden size; default: the preset's"),
        ("--tokens", [4096], "on each rank, 256 to a sample; default: 4096"),
        ("--expert-parallel", [1], "needs that many ranks from a launcher; default: 1"),
    ]:
        swept.add_argument(
            flag, nargs="+", type=at_least(1, MAX_INTEGER), default=default, metavar="N", help=text
        )
    return swept


def _skew(text: str) -> float:
    try:
        if 0 <= float(text) <= MAX_SKEW:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from 0 to {MAX_SKEW}, not {text}")


def run(arguments: argparse.Namespace) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    is_main = os.environ.get("RANK", "0") == "0"
    with holding_results(arguments.out, arguments.target) if is_main else nullcontext():
        {"check": _check, "host": _host}.get(arguments.target, _sweep)(arguments, ranks)


def _host(arguments: argparse.Namespace, _ranks: int) -> None:
    from moediff.engine.cluster import join_cluster
    from moediff.tools.bench.host.command import HostBench, run_host_bench

    bench = HostBench(
        preset=arguments.preset,
        kernel=arguments.kernel,
        precision=arguments.precision,
        zero_stage=arguments.zero_stage,
        expert_parallel=arguments.expert_parallel,
        keep_gathered=arguments.keep_gathered,
        simulated_ranks=arguments.simulate,
        rounds=arguments.rounds,
    )
    with join_cluster() as cluster:
        run_host_bench(bench, cluster, arguments.out)


def _sweep(arguments: argparse.Namespace, ranks: int) -> None:
    sweep = Sweep(
        target=arguments.target,
        preset=arguments.preset,
        tokens=arguments.tokens,
        routers=arguments.router,
        experts=arguments.experts,
        widths=arguments.width,
        skews=arguments.skew,
        expert_parallel=arguments.expert_parallel,
        depth=arguments.depth,
    )
    sweep.cases(ranks)  # Refuse bad arguments before the slow imports.

    import torch

    from moediff.engine.cluster import join_cluster
    from moediff.engine.plan import DTYPES
    from moediff.tools.bench.measuring import Bench
    from moediff.tools.bench.sweeping import run_sweep

    with join_cluster() as cluster:
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)
        precision = arguments.precision or ("bf16" if cluster.device.type == "cuda" else "fp32")
        bench = Bench(cluster, DTYPES[precision], arguments.rounds, arguments.kernels, arguments.compile)
        list(run_sweep(bench, sweep, arguments.out))
        if cluster.is_main:
            console.print(f"Results: {arguments.out / sweep.target}.json and .png")


def _check(arguments: argparse.Namespace, ranks: int) -> None:
    from moediff.distributed.device import uses_gpu

    if not (uses_gpu() or arguments.rehearse):
        raise UserError("The check needs a GPU, and torch sees none. With --rehearse it runs on a CPU.")
    if ranks > 1:
        raise UserError("The check starts its own ranks. Run `moediff bench check` without a launcher.")

    from moediff.tools.bench.check.runner import Check

    names = [name for name in PARTS if name in arguments.parts]
    if failed := Check(arguments.out, arguments.rehearse, arguments.timeout).run(names):
        raise TrainingError(f"These parts fail: {', '.join(failed)}. The report has each fault.")
