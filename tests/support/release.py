"""The first release's own code, from this repository's history."""

import pytest

from tests.support.commands import run, succeed

RELEASE = "e0c0dbe"


def unpack_release(folder):
    if run("git", "archive", "--output", folder / "tree.tar", RELEASE).returncode:
        pytest.skip(f"this copy has no commit {RELEASE}")
    succeed("tar", "-xf", "tree.tar", cwd=folder)
    return folder
