"""Runs that the first release saved, with its own code, resume here to the same losses."""

import shutil
import sys

import pytest
import torch

from tests.support.commands import BIN, succeed
from tests.support.ranks import free_port, start_training
from tests.support.release import unpack_release
from tests.support.runs import ADAM, FAMILIES, TINY, logged_metrics, stored_tensors

pytestmark = pytest.mark.thorough

SETTINGS = [
    *ADAM,
    "model.depth=2",
    "model.kernel=grouped_mm",  # The release would first have to compile its own C++.
    "optimizer.weight_decay=0.1",
    "train.steps=5",
    "checkpoint.every=2",
]


@pytest.fixture(scope="module", params=["promoe_tc", "diffmoe"])
def released(request, tmp_path_factory):
    """A run, and the arguments that it was trained with."""
    folder = unpack_release(tmp_path_factory.mktemp("release"))
    in_release = {"cwd": folder, "PYTHONPATH": folder}
    assert str(folder) in succeed(sys.executable, "-c", "import moediff; print(moediff)", **in_release)
    launch = BIN / "deepspeed", "--master_port", free_port(), "--num_gpus", 2, "launch/train.py"
    arguments = ["--config", str(TINY), f"model.moe={FAMILIES[request.param]}", *SETTINGS]
    succeed(*launch, *arguments, "output_dir=run", "parallel.expert_parallel=2", **in_release)
    return folder / "run", arguments


@pytest.mark.parametrize(("ranks", "stage"), [(2, 3), (4, 3), (1, 1)])
def test_a_resume_gives_the_releases_own_losses_and_weights(released, tmp_path, ranks, stage):
    released_run, arguments = released
    resumed = shutil.copytree(released_run, tmp_path / "run")
    layout = f"parallel.zero_stage={stage}", f"parallel.expert_parallel={ranks}"
    arguments = [*arguments, *layout, f"output_dir={resumed}", "checkpoint.resume_step=2"]
    with start_training(ranks, tmp_path, arguments) as started:
        started.expect(*[0] * ranks)

    assert [row["step"] for row in logged_metrics(resumed)] == [1, 2, 3, 4, 5]
    assert logged_metrics(resumed) == [pytest.approx(row, rel=1e-4) for row in logged_metrics(released_run)]
    torch.testing.assert_close(stored_tensors(resumed), stored_tensors(released_run), rtol=1e-4, atol=1e-5)
