"""Sample images from a run: PNGs, samples.npz and grid.png. Repeat the command to resume."""

import argparse
from typing import get_args

from moediff.cli.arguments import add_local_rank, add_trained_model, at_least
from moediff.diffusion.config import Solver

RUN_SETTINGS = ("prompts", "steps", "solver", "spacing", "guided_channels", "shift", "labels", "batch_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trained_model(parser)
    add_local_rank(parser)
    parser.add_argument("--seed", type=at_least(0), default=0, help="default: 0")
    parser.add_argument(
        "--checkpoints",
        nargs="+",
        type=step_or_all,
        default=[],
        metavar="STEP",
        help="a sweep over these steps, or `all`",
    )
    settings = parser.add_argument_group("settings whose defaults are the run's `sample` section")
    settings.add_argument("--num", type=at_least(1), metavar="N", help="how many images")
    settings.add_argument(
        "--prompt", action="append", dest="prompts", metavar="TEXT", help="repeat it, and images take turns"
    )
    settings.add_argument("--steps", type=at_least(1), help="solver steps")
    settings.add_argument(
        "--guidance", nargs="+", type=float, default=[], metavar="W", help="1 is none; several make a sweep"
    )
    settings.add_argument("--guided-channels", type=at_least(1), metavar="C", help="guide only the first C")
    settings.add_argument("--solver", choices=get_args(Solver))
    settings.add_argument("--spacing", choices=["even", "leading", "trailing"], help="of DDPM's timesteps")
    settings.add_argument("--shift", type=float, help="above 1, more of a flow's steps go to high noise")
    settings.add_argument("--labels", choices=["cycle", "random"])
    settings.add_argument("--batch-size", type=at_least(1), help="images in one forward pass")


def step_or_all(text: str) -> int | str:
    return text if text == "all" else int(text)


def run(arguments: argparse.Namespace) -> None:
    from moediff.distributed.cluster import join_ranks  # Slow to import.
    from moediff.interop.loading import Moved
    from moediff.tools.sampling import Request, sample

    request = Request(
        run=arguments.run,
        out=arguments.out,
        num=arguments.num,
        seed=arguments.seed,
        weights=arguments.weights,
        checkpoints=arguments.checkpoints,
        guidances=arguments.guidance,
        overrides={key: getattr(arguments, key) for key in RUN_SETTINGS},
        moved=Moved(arguments.vae, arguments.text_encoder, arguments.base),
    )
    with join_ranks() as cluster:
        sample(request, cluster)
