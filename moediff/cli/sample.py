"""Sample images from a run: PNGs, samples.npz and grid.png. Repeat the command to resume."""

import argparse
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from moediff.cli.arguments import add_local_rank, add_trained_model, at_least
from moediff.config.limits import MAX_INTEGER
from moediff.data.files.text_files import clean_caption, read_text
from moediff.diffusion.config import SamplePrecision, Solver
from moediff.errors import UserError
from moediff.files import user_path
from moediff.kernels.names import KernelName

MAX_PROMPT_FILE_BYTES = 2**28
RUN_SETTINGS = (
    "steps",
    "solver",
    "spacing",
    "guidance_interval",
    "guided_channels",
    "shift",
    "eta",
    "labels",
    "batch_size",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trained_model(parser)
    add_local_rank(parser)
    parser.add_argument("--seed", type=at_least(0, MAX_INTEGER), default=0, help="default: 0")
    for side in "height", "width":
        parser.add_argument(
            f"--{side}", type=at_least(1, MAX_INTEGER), metavar="PIXELS", help="default: the model's own"
        )
    parser.add_argument(
        "--precision",
        choices=get_args(SamplePrecision),
        default="fp32",
        help="precision of the denoiser's matmuls; tf32 needs a GPU; default: fp32",
    )
    parser.add_argument(
        "--kernel", choices=get_args(KernelName), default="auto", help="as model.kernel; default: auto"
    )
    parser.add_argument(
        "--shard",
        action=argparse.BooleanOptionalAction,
        help="split the model's weights over the ranks, which changes no sample; "
        "default: if they would take over half of a rank's free memory",
    )
    parser.add_argument(
        "--checkpoints",
        nargs="+",
        type=step_or_all,
        default=[],
        metavar="STEP",
        help="sample from the checkpoints of these steps, or from `all`",
    )
    settings = parser.add_argument_group("settings whose defaults are the run's `sample` section")
    settings.add_argument("--num", type=at_least(1, MAX_INTEGER), metavar="N", help="how many images")
    settings.add_argument(
        "--prompt",
        action="append",
        dest="prompts",
        metavar="TEXT",
        help="may be repeated; the images then cycle through the prompts",
    )
    settings.add_argument(
        "--prompts",
        action="append",
        type=user_path,
        metavar="FILE",
        help="a text file with one prompt on each line",
    )
    settings.add_argument(
        "--class",
        action="append",
        dest="classes",
        metavar="NAME_OR_NUMBER",
        help="may be repeated; the images then cycle through these classes",
    )
    settings.add_argument("--steps", type=at_least(1), help="solver steps")
    settings.add_argument(
        "--guidance",
        nargs="+",
        type=float,
        default=[],
        metavar="W",
        help="the guidance scale; 1 turns it off, and several values make a sweep",
    )
    settings.add_argument(
        "--guidance-interval",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="apply guidance only at these noise levels, where 0 is the data and 1 is pure noise",
    )
    settings.add_argument(
        "--guided-channels", type=at_least(1), metavar="C", help="apply guidance only to the first C channels"
    )
    settings.add_argument("--solver", choices=get_args(Solver))
    settings.add_argument(
        "--spacing", choices=["even", "leading", "trailing"], help="how DDPM's timesteps are spaced"
    )
    settings.add_argument("--shift", type=float, help="above 1, more of a flow's steps go to high noise")
    settings.add_argument(
        "--eta", type=float, help="how much noise each step of ddim or EDM adds, from 0 to 1"
    )
    settings.add_argument("--labels", choices=["cycle", "random"])
    settings.add_argument("--batch-size", type=at_least(1), help="images in one forward pass")
    title = "autoguidance, in place of classifier-free guidance; --guidance is then 2 by default"
    guides = parser.add_argument_group(title).add_mutually_exclusive_group()
    guides.add_argument(
        "--guide", metavar="PATH", help="a weaker model to guide by, in any form that RUN takes"
    )
    guides.add_argument(
        "--autoguidance",
        action="store_true",
        help="guide by the run's checkpoint nearest to 1/16 of the steps",
    )
    _add_adapter_arguments(parser.add_argument_group("for a run of conditional adapters"))


def _add_adapter_arguments(group: Any) -> None:
    for option, kind, value, purpose in (
        (
            "--condition",
            user_path,
            "FILE_OR_FOLDER",
            "the images that an adapter is conditioned on; with several adapters, every combination is "
            "sampled",
        ),
        (
            "--encoded",
            user_path,
            "FILE_OR_FOLDER",
            "in place of --condition: the output of the adapter's encoder, such as edge maps",
        ),
        ("--scale", float, "W", "an adapter's strength; 0 turns it off"),
        ("--encoder", str, "PATH", "where an adapter's encoder is now, if it has moved"),
    ):
        group.add_argument(
            option,
            action="append",
            type=named(kind, value),
            default=[],
            metavar=f"NAME={value}",
            help=purpose,
        )
    group.add_argument("--controlnet", metavar="PATH", help="where the ControlNet is now, if it has moved")
    group.add_argument(
        "--withhold-prompt",
        type=at_least(0),
        default=0,
        metavar="K",
        help="leave out the prompt in the solver's first K steps",
    )


def named(kind: Callable[[str], Any], placeholder: str) -> Callable[[str], tuple[str, Any]]:
    def name_and_value(text: str) -> tuple[str, Any]:
        name, _, value = text.partition("=")
        if not (name and value):
            raise argparse.ArgumentTypeError(f"write NAME={placeholder} with an adapter's name, not {text}")
        return name, kind(value)

    return name_and_value


def _by_name(arguments: argparse.Namespace, option: str) -> dict[str, Any]:
    pairs = getattr(arguments, option)
    if len(dict(pairs)) < len(pairs):
        raise UserError(f"--{option} names an adapter twice. Give it once; a folder can hold several files.")
    return dict(pairs)


def step_or_all(text: str) -> int | str:
    return text if text == "all" else int(text)


def _read_prompts(file: Path) -> list[str]:
    lines = enumerate(read_text(file, MAX_PROMPT_FILE_BYTES).split("\n"), start=1)
    prompts = [clean_caption(line, f"{file}, line {number}") for number, line in lines]
    if not any(prompts):
        raise UserError(f"{file} holds no prompt. Write one on each line.")
    return [prompt for prompt in prompts if prompt]


def run(arguments: argparse.Namespace) -> None:
    given = (_read_prompts(each) if isinstance(each, Path) else [each] for each in arguments.prompts or ())
    prompts = list(chain.from_iterable(given)) or None

    from moediff.distributed.cluster import join_ranks, sharing_work  # Slow to import.
    from moediff.inference.conditional.loading import Changes
    from moediff.inference.loading import OpenOptions
    from moediff.tools.sampling.command import sample
    from moediff.tools.sampling.conditioned import ConditionRequest
    from moediff.tools.sampling.request import Request

    request = Request(
        run=arguments.run,
        out=arguments.out,
        num=arguments.num,
        seed=arguments.seed,
        weights=arguments.weights,
        precision=arguments.precision,
        kernel=arguments.kernel,
        checkpoints=arguments.checkpoints,
        guidances=arguments.guidance,
        overrides={key: getattr(arguments, key) for key in RUN_SETTINGS} | {"prompts": prompts},
        options=OpenOptions(arguments.vae, arguments.text_encoder, arguments.base, arguments.trust_code),
        shard=arguments.shard,
        guide=arguments.guide,
        autoguidance=arguments.autoguidance,
        classes=tuple(arguments.classes or ()),
        size=(arguments.height, arguments.width),
        conditions=ConditionRequest(
            images=_by_name(arguments, "condition"),
            encoded=_by_name(arguments, "encoded"),
            withheld_steps=arguments.withhold_prompt,
            changes=Changes(
                _by_name(arguments, "scale"), _by_name(arguments, "encoder"), arguments.controlnet
            ),
        ),
    )
    with sharing_work(), join_ranks() as cluster:
        sample(request, cluster)
