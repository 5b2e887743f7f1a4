import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from moediff.cli.main import main
from moediff.data.config import DataConfig
from moediff.data.source import View
from moediff.distributed.cluster import join_ranks
from moediff.inference.loading import open_model
from moediff.tools.probe.features import Encoder
from moediff.tools.probe.heads import Heads, Training
from moediff.tools.probe.splits import open_splits
from tests.support.commands import succeed
from tests.support.images import save_images
from tests.support.pixel import save_shades, save_untrained

QUICK = ["--epochs", "3", "--batch-size", "15", "--lr", "0.1"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    return save_untrained(
        folder / "run", "seed=3", "data.kind=idx", f"data.path={save_shades(folder / 'shades')}"
    )


def probed(run, *arguments):
    assert (
        main(["probe", str(run), *QUICK, *map(str, arguments), "--out", str(run.parent / "new/out.json")])
        == 0
    )
    return json.loads((run.parent / "new/out.json").read_text())


def splits_of(run, must_choose):
    return open_splits(
        DataConfig(kind="idx", path=str(run.parent / "shades")), None, (1, 8, 8), None, must_choose
    )


def test_the_grid_is_chosen_without_the_test_split(run, tmp_path, capsys):
    result = probed(run, "--grid")
    assert [(row["level"], row["block"]) for row in result["validation"]] == [
        (t, b) for t in (3, 4, 5) for b in (1, 2, 3, 4)
    ]
    best = max(result["validation"], key=lambda row: row["accuracy"])
    assert (result["level"], result["block"]) == (best["level"], best["block"])
    assert result["accuracy"] > 0.9
    assert capsys.readouterr().out.count("Test accuracy") == 1

    swapped = probed(run, "--grid", "--data-path", save_shades(tmp_path, test_shift=1))
    assert swapped == result | {"accuracy": pytest.approx(1 - result["accuracy"])}


def test_each_head_learns_as_a_plain_linear_layer_would(run):
    stored, train = open_model(run), splits_of(run, must_choose=False).train
    encoder = Encoder(stored.load(), stored.usage.objective, [4, 9], [1, 3])
    with join_ranks() as cluster:
        heads = Heads(encoder, 2, Training(epochs=3, batch_size=16, lr=0.05, seed=0), cluster)
        heads.fit(train)
        heads.keep_only(2)

        layer = torch.nn.Linear(6, 2)
        optimizer = torch.optim.Adam(map(torch.nn.init.zeros_, layer.parameters()), 0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
        for epoch in range(3):
            for batch, _ in train.batches(16, 0, cluster, epoch):
                optimizer.zero_grad()
                features = Encoder(encoder.model, stored.usage.objective, [9], [1])(
                    batch["data"], batch["noise"]
                )
                F.cross_entropy(layer(features[0]), batch["label"]).backward()
                optimizer.step()
            schedule.step()
    torch.testing.assert_close(
        heads.weights, torch.cat([layer.weight.T, layer.bias[None]]), rtol=1e-4, atol=1e-4
    )


def test_only_training_images_are_moved_and_every_epoch_is_new(run):
    train, validation, test = splits_of(run, must_choose=True)
    assert sorted([*train.indices, *validation.indices]) == list(range(50))
    with join_ranks() as cluster:
        [(tested, _)], [(first, _)], [(second, _)] = (
            split.batches(99, 0, cluster, epoch) for split, epoch in ((test, None), (train, 0), (train, 1))
        )
    assert np.array_equal(tested["data"], [test.source.read(index, View()).values for index in range(21)])
    assert not torch.equal(first["label"], second["label"])
    assert not torch.isin(first["noise"][:, 0, 0, 0], second["noise"][:, 0, 0, 0]).any()
    has_black_edge = (first["data"] == -1).all(-1).any(-1) | (first["data"] == -1).all(-2).any(-1)
    assert 0.7 < has_black_edge.float().mean() < 1  # 8 of 9 crops are off centre.


def test_untrained_takes_the_seeds_initial_weights(run, capsys):
    def losses(*arguments):
        result = probed(run, "--block", 2, *arguments)
        assert (result["level"], result["pictures"]["train"], result["validation"]) == (4, 50, [])
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("epoch")]

    assert losses("--untrained", "--seed", 3) == losses("--seed", 3)  # This run has taken no step.
    assert losses("--untrained") != losses()


def test_class_folders_need_a_test_path_with_the_same_classes(run, tmp_path, capsys):
    data = ["--block", 1, "--data-kind", "folder", "--data-path", save_images(tmp_path / "train", 9)]
    result = probed(run, *data, "--train-samples", 6, "--test-path", save_images(tmp_path / "test", 3))
    assert result["pictures"] == {"train": 6, "validation": 0, "test": 3}
    assert (
        main(["probe", str(run), *map(str, data), "--test-path", str(save_images(tmp_path / "few", 2))]) == 2
    )
    assert "other classes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (None, [], "no block 7. Give a --block from 1 to 4"),
        (None, ["--block", "1", "--level", "19"], "--level from 1 to 18"),
        (None, ["--grid", "--train-samples", "9"], "needs 10 training images"),
        (None, ["--grid", "--test-path", "x"], "is for folder, parquet or webdataset"),
        (None, ["--grid", "--data-kind", "cifar10"], "needs data.path"),
        (None, ["--grid", "--out", "results"], "ends in .json"),
        ("inference/unet-export-version-1", ["--grid"], "Give --data-path"),
        ("tools/export-version-1", [], "needs an unconditional UNet"),
    ],
)
def test_mistakes_are_refused(run, capsys, source, arguments, message):
    assert main(["probe", str(Path(__file__).parents[1] / source if source else run), *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist"
)
def test_a_trained_network_beats_an_untrained_one(tmp_path):
    root = Path(__file__).parents[2]
    succeed(sys.executable, "-m", "demos.probe_fashion", cwd=tmp_path, timeout=3600, PYTHONPATH=root)
