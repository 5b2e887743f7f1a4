import os

import pytest

from moediff.kernels.extension import load_extension
from tests.support.ranks import Ranks, wait_for


def load_with(compiler, cache):
    os.environ.update(CXX=str(compiler), TORCH_EXTENSIONS_DIR=str(cache))
    load_extension("block_cpu")


@pytest.mark.thorough
def test_ranks_build_once_even_after_a_build_was_killed(tmp_path):
    calls = tmp_path / "calls"
    for name, action in [
        ("stalling", "while kill -0 $PPID; do sleep 0.1; done"),
        ("counting", 'exec c++ "$@"'),
    ]:
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} >> {calls}\n{action}\n")
        (tmp_path / name).chmod(0o755)

    with Ranks(1, tmp_path, load_with, tmp_path / "stalling", tmp_path / "cache"):
        wait_for(calls.exists)
    assert list(tmp_path.glob("cache/moediff/*.lock"))
    with Ranks(3, tmp_path, load_with, tmp_path / "counting", tmp_path / "cache") as ranks:
        ranks.expect(0, 0, 0)

    assert calls.read_text().split() == ["stalling", "counting"]
