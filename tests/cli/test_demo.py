"""The commands of `make demo`, cut short."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from moediff import load_model
from moediff.cli.main import main
from tests.support.commands import BIN, on_two_ranks, succeed
from tests.support.runs import logged_metrics


def train(run, *overrides):
    settings = "parallel.expert_parallel=2", f"output_dir={run}", *overrides
    succeed(*on_two_ranks("--config", "configs/digits.yaml", *settings), timeout=600)
    return run


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    short = "train.steps=20", "checkpoint.every=10", "log={every: 5, preview_every: 10}", "sample.steps=4"
    return train(tmp_path_factory.mktemp("demo") / "run [1]", *short)


def sample(run, out, *options):
    assert main(["sample", str(run), "--out", str(out), *map(str, options)]) == 0
    with np.load(out / "samples.npz") as samples:
        return samples["arr_0"]


@pytest.mark.thorough
def test_after_half_its_steps_a_classifier_reads_the_digits_that_were_asked_for(tmp_path):
    run = train(tmp_path / "run [1]", "train.steps=400")
    output = succeed(BIN / "moediff", "sample", run, "--out", tmp_path, "--num", 200)
    with np.load(tmp_path / "samples.npz") as samples:
        images, labels = samples["arr_0"], samples["arr_1"]
    digits = load_digits()
    classifier = SVC(gamma=0.001).fit(digits.data, digits.target)

    assert (images.shape, images.dtype, np.bincount(labels).tolist()) == ((200, 8, 8, 1), np.uint8, [20] * 10)
    assert classifier.score(images.reshape(200, 64) / 255 * 16, labels) >= 0.95
    with Image.open(output.splitlines()[-1].removeprefix("Grid: ")) as grid:
        assert grid.width > 1000


def test_run_folder(demo):
    assert {str(path.relative_to(demo)) for path in (*demo.glob("*"), *demo.glob("*/*"))} == {
        *("config.yaml", "train.log", "metrics.jsonl", "previews", "checkpoints", "status"),
        *(f"previews/step-000000{step}.png" for step in (10, 20)),
        *(f"checkpoints/step-000000{step}" for step in (10, 20)),
    }
    log, metrics = (demo / "train.log").read_text(), logged_metrics(demo)
    assert "2 × CPU, ZeRO-3, EP 2, fp32, backend fused_cpu" in log
    assert "images/s" in log
    assert [row["step"] for row in metrics] == list(range(5, 21, 5))
    assert {name for name in metrics[-1] if "/" not in name} == {
        "step",
        "loss",
        "grad_norm",
        "lr",
        "mse",
        "contrastive",
    }
    assert metrics[-1]["loss"] == pytest.approx(metrics[-1]["mse"] + metrics[-1]["contrastive"])


@pytest.mark.parametrize(
    "option", ["--seed=1", "--steps=3", "--guidance=0.5", "--weights=live", "--solver=heun", "--shift=3"]
)
def test_each_sampling_option_counts(demo, tmp_path, option):
    assert not np.array_equal(
        sample(demo, tmp_path / "changed", "--num=4", option), sample(demo, tmp_path, "--num=4")
    )


def test_an_image_does_not_depend_on_the_count_or_the_batch(demo, tmp_path):
    few, many = (
        sample(demo, tmp_path / "few", "--num=5", "--batch-size=2"),
        sample(demo, tmp_path, "--num=12"),
    )
    assert np.abs(few.astype(int) - many[:5]).max() <= 1


def test_load_model_takes_a_run_or_a_checkpoint(demo):
    inputs = torch.zeros(2, 1, 8, 8), torch.tensor([500.0, 10.0]), torch.tensor([3, 10])
    paths = str(demo), demo / "checkpoints/step-00000020", demo / "checkpoints/step-00000010"
    of_run, newest, older = (load_model(path)(*inputs).sample for path in paths)

    assert of_run.shape == (2, 2, 8, 8)
    assert torch.equal(of_run, newest)
    assert not torch.equal(of_run, older)
