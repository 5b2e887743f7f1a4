"""Estimate a run's memory, disk and hours on a cluster, and recommend a layout."""

import argparse

from moediff.cli.arguments import add_trust_code, at_least, positive
from moediff.console import console
from moediff.distributed.cards import CARDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a YAML file or a bundled name, as for train")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example train.precision=fp32")
    parser.add_argument("--nodes", type=at_least(1), default=1, metavar="N", help="default: 1")
    parser.add_argument(
        "--gpus", type=at_least(1), default=8, metavar="G", help="GPUs in each node; default: 8"
    )
    parser.add_argument("--gpu", type=str.lower, choices=CARDS, default="h100", help="default: h100")
    parser.add_argument(
        "--gpu-memory", type=gibibytes, metavar="GIB", help="memory of one GPU; default: that of --gpu"
    )
    parser.add_argument(
        "--network", type=positive, default=400, metavar="GBIT", help="Gbit/s from each node; default: 400"
    )
    parser.add_argument(
        "--samples",
        type=at_least(1, 10**12),
        metavar="N",
        help="the number of training samples, needed if the run's length is in train.epochs",
    )
    add_trust_code(parser, "the config or its stored model")


def gibibytes(text: str) -> float:
    return positive(text.lower().removesuffix("b").removesuffix("i").removesuffix("g"))


def run(arguments: argparse.Namespace) -> None:
    from moediff.tools.plan.report import plan_report  # Slow to import.
    from moediff.tools.plan.timing import Hardware

    card = CARDS[arguments.gpu]
    card = card._replace(gib=arguments.gpu_memory or card.gib)
    hardware = Hardware(arguments.nodes, arguments.gpus, arguments.gpu, card, arguments.network)
    lines = plan_report(
        arguments.config, arguments.overrides, hardware, arguments.samples, arguments.trust_code
    )
    console.print("\n".join(lines))
