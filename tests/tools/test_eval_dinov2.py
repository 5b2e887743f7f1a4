"""`moediff eval --features dinov2` through transformers, on a tiny model and on the real small one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy import linalg
from sklearn.datasets import load_digits

from moediff.cli.main import main
from moediff.tools.evaluation.dinov2 import Dinov2
from tests.support.hub import require_model

DIGITS = (load_digits().images[..., None] * 255 / 16).astype(np.uint8)
SMALL = "facebook/dinov2-small"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=518, initializer_range=0.3
    )
    folder = tmp_path_factory.mktemp("dinov2")
    Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("reference.npz", DIGITS[:20], mu=np.zeros(2048), mu_s=np.zeros(2023))


def evaluate(model, *samples, reference="reference.npz"):
    options = ["--reference", reference, "--features", "dinov2", "--model", str(model), "--out", "new/a.json"]
    return main(["eval", *samples, *options])


def written():
    return json.loads(Path("new/a.json").read_text())


def test_features_are_the_class_token_with_the_original_resize_and_position_table(tiny):
    from transformers import Dinov2Model

    images = np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3), np.uint8)
    resized = np.stack([Image.fromarray(one).resize((224, 224), Image.Resampling.BICUBIC) for one in images])
    pixels = torch.tensor((resized / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    module = Dinov2Model.from_pretrained(tiny).requires_grad_(False)
    stock = module(pixels.permute(0, 3, 1, 2)).last_hidden_state[:, 0]

    # Patch i of 16 looks at (i + ½) / 16.1 of the way across the trained table.
    table = module.embeddings.position_embeddings
    places = 2 * (torch.arange(16) + 0.5) / 16.1 - 1
    grid = torch.stack(torch.meshgrid(places, places, indexing="xy"), dim=-1)[None]
    trained = table[0, 1:].T.reshape(1, -1, 37, 37)
    small = torch.nn.functional.grid_sample(trained, grid, "bicubic", "border", align_corners=False)
    table.data = torch.cat([table[:, :1], small.flatten(2).mT], dim=1)
    expected = module(pixels.permute(0, 3, 1, 2)).last_hidden_state[:, 0]

    torch.testing.assert_close(Dinov2(str(tiny), torch.device("cpu"))(images).pooled, expected)
    assert not torch.allclose(stock, expected, atol=1e-4)


def test_a_sweep_makes_one_table_and_reads_the_reference_once(tiny, capsys, monkeypatch):
    sets = {"step-00000001-guidance-1": 255 - DIGITS[20:90], "step-00000002-guidance-1": DIGITS[:20]}
    for name, images in sets.items():
        Path("[red]", name).mkdir(parents=True)
        np.savez(Path("[red]", name, "samples.npz"), images)
    outputs, call = [], Dinov2.__call__
    monkeypatch.setattr(Dinov2, "__call__", lambda *given: outputs.append(call(*given)) or outputs[-1])

    assert evaluate(tiny, "[red]") == 0
    features = torch.cat([output.pooled for output in outputs]).double().numpy()
    assert len(features) == 20 + 70 + 20
    reference, samples = features[:20], features[20:90]
    # The last feature follows from the others after a layer norm, and SciPy wants a regular matrix.
    axes = linalg.null_space(np.ones((1, 8)))
    one, other = np.cov(reference @ axes, rowvar=False), np.cov(samples @ axes, rowvar=False)
    spread = np.trace(one + other - 2 * linalg.sqrtm(one @ other).real)
    expected = np.square(reference.mean(0) - samples.mean(0)).sum() + spread

    content, table = written(), capsys.readouterr().out
    inverted, same = content["results"]
    assert inverted["metrics"]["FD-DINOv2"] == pytest.approx(expected, rel=1e-6)
    assert same["metrics"] == pytest.approx({"FD-DINOv2": 0, "precision": 1, "recall": 1}, abs=1e-9)
    assert (inverted["pictures"], inverted["shape"]) == (70, [8, 8, 1])
    assert content["format_version"] == 1
    assert content["reference"]["stored_statistics"] == []
    assert content["network"]["name"] == f"DINOv2 {tiny}"
    assert f"Features: DINOv2 {tiny} (SHA-256 {content['network']['sha256'][:8]}" in table
    assert f"| [red]/step-00000001-guidance-1/samples.npz |     70 | {expected:9.2f} |" in table
    assert [row.endswith("| best |") for row in table.splitlines() if "[red]" in row] == [False, True]
    assert content["best"] == same["path"]


def test_sets_before_a_damaged_one_keep_their_scores(tiny, capsys):
    Path("cut").mkdir()
    for index in range(4):
        Image.fromarray(DIGITS[index, ..., 0]).save(f"cut/{index}.png")
    Path("cut/3.png").write_bytes(Path("cut/3.png").read_bytes()[:60])
    assert evaluate(tiny, "reference.npz", "cut") == 2
    printed = capsys.readouterr()
    assert "cut/3.png" in printed.err
    assert "| reference.npz |" in printed.out
    assert [result["path"] for result in written()["results"]] == ["reference.npz"]


def test_wrong_models_and_references_are_refused(tiny, capsys):
    def refusal(*arguments, **options):
        assert evaluate(*arguments, **options) == 2
        return capsys.readouterr().err

    np.savez("statistics.npz", mu=np.zeros(8), sigma=np.eye(8))
    assert "serve Inception only" in refusal(tiny, "reference.npz", reference="statistics.npz")
    Path("model").mkdir()
    assert "Cannot load model" in refusal("model", "reference.npz")
    Path("model/config.json").write_text('{"model_type": "vit"}')
    assert "of type vit" in refusal("model", "reference.npz")

    shutil.copy(tiny / "config.json", "model")
    weights = load_file(tiny / "model.safetensors")
    save_file(weights | {"layernorm.bias": torch.full([8], torch.nan)}, "model/model.safetensors")
    assert "not finite" in refusal("model", "reference.npz")
    del weights["layernorm.bias"]
    save_file(weights, "model/model.safetensors")
    assert "lacks layernorm.bias" in refusal("model", "reference.npz")


def test_the_real_network_ranks_real_digits_above_shuffled_pixels():
    require_model(SMALL, "config.json", "model.safetensors")
    np.savez("reference.npz", DIGITS[:10])
    np.savez("real.npz", DIGITS[10:20])
    np.savez("shuffled.npz", np.random.default_rng(0).permuted(DIGITS[10:20], axis=2))
    assert evaluate(SMALL, "real.npz", "shuffled.npz") == 0
    real, shuffled = (result["metrics"] for result in written()["results"])
    assert 2 * real["FD-DINOv2"] < shuffled["FD-DINOv2"]
    assert real["precision"] > 0.7 > 0.3 > shuffled["precision"]
    assert written()["network"]["name"] == f"DINOv2 {SMALL}"
