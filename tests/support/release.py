"""The first release's own code, from this repository's history."""

import pytest

from tests.support.commands import run, succeed

RELEASE = "e0c0dbe"
# A script that runs its arguments as commands, each in a fork: that release cannot train twice in a process.
IN_FORKS = """
import os, shlex, sys, moediff.engine.loop, moediff.recipes.pixart.recipe
from moediff.cli.main import main
assert moediff.__file__.startswith(os.environ["PYTHONPATH"])
for command in sys.argv[1:]:
    if not os.fork():
        os._exit(main(shlex.split(command)))
    assert os.wait()[1] == 0, command
"""


def unpack_release(folder):
    if run("git", "archive", "--output", folder / "tree.tar", RELEASE).returncode:
        pytest.skip(f"this copy has no commit {RELEASE}")
    succeed("tar", "-xf", "tree.tar", cwd=folder)
    return folder
