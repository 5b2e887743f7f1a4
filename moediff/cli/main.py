"""The `moediff` command."""

import argparse
import logging
import os
import sys
import time
from collections.abc import Sequence

from moediff import __version__
from moediff.cli import bench, cache, evaluate, export, importing, plan, probe, report, sample, train
from moediff.console import ConsoleHandler
from moediff.errors import TrainingError, UserError, explain_lack_of_memory

COMMANDS = {
    "train": train,
    "cache": cache,
    "sample": sample,
    "eval": evaluate,
    "probe": probe,
    "report": report,
    "export": export,
    "import": importing,
    "plan": plan,
    "bench": bench,
}
SECONDS_FOR_FIRST_RANK = 10


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a user's mistake, 1 for a run that failed."""
    name, arguments = _parse(sys.argv[1:] if argv is None else argv)
    logger = logging.getLogger("moediff")
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logger.handlers = [ConsoleHandler() if os.environ.get("RANK", "0") == "0" else logging.NullHandler()]
    try:
        with explain_lack_of_memory():
            COMMANDS[name].run(arguments)
    except (UserError, TrainingError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # Most errors occur on every rank. Waiting lets the first rank report, after which the launcher
            # ends this one, so that the message is printed only once.
            time.sleep(SECONDS_FOR_FIRST_RANK)
        print(f"moediff: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parse(argv: Sequence[str]) -> tuple[str, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="moediff", description="Mixture-of-experts diffusion transformers.")
    parser.add_argument("--version", action="version", version=f"moediff {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    name = parser.parse_args(argv[:1]).command if not argv or argv[0] not in COMMANDS else argv[0]
    own = subparsers.choices[name]
    # Overrides may come before and after --config. Only a command's own parser can allow that, and only if
    # the command has no sub-commands.
    return name, (own.parse_intermixed_args if name != "bench" else own.parse_args)(argv[1:])
