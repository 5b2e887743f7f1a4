"""Arguments that several commands share."""

import argparse
import math
from collections.abc import Callable

from moediff.config.limits import MAX_BATCH
from moediff.files import user_path

STORED_MODEL = "a run, a checkpoint, an export, a diffusers folder, or org/name[@revision] on Hugging Face"


def at_least(minimum: int, maximum: int = MAX_BATCH) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        if int(text) > maximum:
            raise argparse.ArgumentTypeError(f"must be at most {maximum:,}, not {text}")
        return int(text)

    return integer


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
    return float(text)


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    """The deepspeed launcher passes this, and sets LOCAL_RANK too."""
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)


def add_trust_code(parser: argparse.ArgumentParser, holder: str) -> None:
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help=f"import the classes from outside moediff that {holder} names",
    )


def add_trained_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=STORED_MODEL)
    parser.add_argument("--out", type=user_path, required=True, metavar="DIR", help="where to write")
    parser.add_argument("--weights", choices=["ema", "live"], help="default: the run's sample.weights")
    for option, part in (("--vae", "VAE"), ("--text-encoder", "text encoder"), ("--base", "base model")):
        parser.add_argument(option, metavar="PATH", help=f"where the run's {part} is now, if it has moved")
    add_trust_code(parser, "the run")
