"""Commands in a process of their own, so that a test can tell which of a user's modules they import."""

import os
import shlex
import sys

import numpy as np

from moediff.cli.main import main
from tests.support.ranks import Ranks


def _commands(folder, commands, unimported):
    os.chdir(folder)
    for command in commands:
        if status := main(shlex.split(command)):
            break
    assert unimported not in sys.modules
    return status


def command_line(folder, *commands, ranks=1, exits=0, unimported=None):
    """Run the commands in `folder` until one fails, and return their output on one line."""
    with Ranks(ranks, folder, _commands, folder, commands, unimported) as started:
        return " ".join(started.expect(*[exits] * ranks).split())


def samples(folder):
    return np.load(folder / "samples.npz")["arr_0"]
