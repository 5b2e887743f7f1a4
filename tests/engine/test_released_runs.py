"""Runs that the first release saved, with its own code, resume here to the same losses."""

import shutil
import sys

import pytest
import torch

from tests.support.commands import BIN, run, succeed
from tests.support.ranks import ROOT, free_port
from tests.support.runs import ADAM, FAMILIES, TINY, finish, logged_metrics, stored_tensors

pytestmark = pytest.mark.thorough

RELEASE = "e0c0dbe"
SETTINGS = [
    f"model.moe={FAMILIES['promoe_tc']}",
    "model.kernel=grouped_mm",  # The release would first have to compile its own C++.
    "optimizer.weight_decay=0.1",
    "train.steps=5",
    "checkpoint.every=2",
]


@pytest.fixture(scope="module")
def released_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    if run("git", "archive", "--output", folder / "tree.tar", RELEASE).returncode:
        pytest.skip(f"this copy has no commit {RELEASE}")
    succeed("tar", "-xf", "tree.tar", cwd=folder)
    in_release = {"cwd": folder, "PYTHONPATH": folder}
    assert str(folder) in succeed(sys.executable, "-c", "import moediff; print(moediff)", **in_release)
    launch = BIN / "deepspeed", "--master_port", free_port(), "--num_gpus", 2, "launch/train.py"
    layout = "model.depth=2", "parallel.zero_stage=3", "parallel.expert_parallel=2"
    succeed(*launch, "--config", ROOT / TINY, "output_dir=run", *ADAM, *layout, *SETTINGS, **in_release)
    return folder / "run"


@pytest.mark.parametrize(("ranks", "stage"), [(2, 3), (4, 3), (2, 1), (1, 0)])
def test_a_resume_gives_the_releases_own_losses_and_weights(released_run, tmp_path, ranks, stage):
    resumed = shutil.copytree(released_run, tmp_path / "run")
    finish(resumed, *SETTINGS, "checkpoint.resume_step=2", f"parallel.zero_stage={stage}", ranks=ranks)

    assert [row["step"] for row in logged_metrics(resumed)] == [1, 2, 3, 4, 5]
    assert logged_metrics(resumed) == [pytest.approx(row, rel=1e-4) for row in logged_metrics(released_run)]
    torch.testing.assert_close(stored_tensors(resumed), stored_tensors(released_run), rtol=1e-4, atol=1e-5)
