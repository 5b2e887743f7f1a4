"""`moediff eval` on torch-fidelity's real Inception, with random weights in place of the published ones."""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special, stats

from moediff.cli.main import main
from moediff.tools.evaluation import inception

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 20, 20, 3), np.uint8)
IMAGES[[0, 1, 2], :, :, [0, 1, 2]] = 255  # An untrained network hardly tells one noise from another.


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("torch_fidelity", reason="the `inception` extra is not installed")


@pytest.fixture(scope="module")
def module(library):
    kind = library.FeatureExtractorInceptionV3
    with pytest.MonkeyPatch.context() as patch:  # It cannot be built without weights.
        patch.setattr(library.feature_extractor_inceptionv3, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(kind, "load_state_dict", lambda *_: None)
        module = kind("inception", ["2048"])
    torch.manual_seed(0)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.nn.init.normal_(module.fc.weight)
    torch.nn.init.normal_(module.fc.bias, std=100)
    return module


@pytest.fixture(scope="module")
def weights(module, tmp_path_factory):
    path = tmp_path_factory.mktemp("inception") / "weights.pth"
    tensors = {name: value for name, value in module.state_dict().items() if value.is_floating_point()}
    torch.save(tensors, path, _use_new_zipfile_serialization=False)  # The format of files from 2019.
    return path


@pytest.fixture(autouse=True)
def _samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    np.savez("samples.npz", IMAGES)


def evaluate(*options, reference="samples.npz"):
    return main(["eval", "samples.npz", "--reference", reference, "--out", "a.json", *map(str, options)])


def as_the_graph_sees_them(module):
    """`pool_3`, and `mixed_6/conv` in TensorFlow's layout, from TensorFlow 1's resize written out."""
    places = np.arange(299) * 20 / 299
    resize = np.stack([np.interp(places, np.arange(20), row) for row in np.eye(20)])
    values = np.einsum("nhwc,hy,wx->ncyx", IMAGES, resize, resize, optimize=True)
    values = (torch.from_numpy(values).float() - 128) / 128
    blocks = [name for name, _ in module.named_children() if name.startswith("Mixed")]
    for name, layer in list(module.named_children())[:-1]:
        values = layer(values)
        if name == blocks[6]:  # After `mixed` and `mixed_1` to `mixed_5`. `conv` is its first branch.
            spatial = values.numpy().transpose(0, 2, 3, 1)[..., :7].reshape(len(IMAGES), -1)
    return values.flatten(1).double().numpy(), spatial.astype(np.float64)


def test_all_five_metrics_against_a_reference_with_statistics(module, weights, capsys):
    pooled, spatial = as_the_graph_sees_them(module)
    statistics = {
        "mu": 1.1 * pooled.mean(0),
        "sigma": np.cov(2 * pooled, rowvar=False),
        "mu_s": 1.1 * spatial.mean(0),
        "sigma_s": np.cov(2 * spatial, rowvar=False),
    }
    np.savez("reference.npz", IMAGES, **statistics)
    probabilities = special.softmax(pooled @ module.fc.weight.double().numpy().T, axis=1)
    expected = {
        "FID": np.square(0.1 * pooled.mean(0)).sum() + pooled.var(0, ddof=1).sum(),
        "sFID": np.square(0.1 * spatial.mean(0)).sum() + spatial.var(0, ddof=1).sum(),
        "IS": np.exp(stats.entropy(probabilities, probabilities.mean(0), axis=1).mean()),
        "precision": 1,
        "recall": 1,
    }
    assert expected["IS"] > 1.01

    assert evaluate("--model", weights, reference="reference.npz") == 0
    content, printed = json.loads(Path("a.json").read_text()), capsys.readouterr().out
    assert content["results"][0]["metrics"] == pytest.approx(expected, rel=1e-4)
    assert content["reference"]["stored_statistics"] == ["FID", "sFID"]
    assert content["network"]["sha256"] == hashlib.sha256(weights.read_bytes()).hexdigest()
    assert "is not the published file" in printed
    assert f"Features: Inception v3 with the weights in {weights}" in printed


def test_a_download_is_checked_and_kept(library, weights, monkeypatch, capsys):
    source = Path("source.pth").absolute()
    source.symlink_to(weights)
    monkeypatch.setattr(library.feature_extractor_inceptionv3, "URL_INCEPTION_V3", source.as_uri())
    assert evaluate() == 2
    assert "invalid hash" in capsys.readouterr().err

    monkeypatch.setattr(inception, "PUBLISHED_SHA256", hashlib.sha256(weights.read_bytes()).hexdigest())
    inception.Inception(None, torch.device("cpu"))
    source.unlink()
    assert inception.Inception(None, torch.device("cpu")).identity.name == "Inception v3 of 2015-12-05"


def test_other_files_are_refused_and_only_tensors_are_unpickled(module, capsys):
    assert evaluate("--model", "facebook/dinov2-small") == 2
    assert "add --features dinov2" in capsys.readouterr().err
    for content, cause in [
        (module.state_dict() | {"fc.bias": torch.zeros(1000)}, "RuntimeError"),
        ({"args": argparse.Namespace()}, "UnpicklingError"),
    ]:
        torch.save(content, "other.pth")
        assert evaluate("--model", "other.pth") == 2
        assert f"1008 classes ({cause})" in capsys.readouterr().err


def test_without_the_extra_the_message_names_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    assert evaluate() == 2
    assert "Install moediff's `inception` extra, or use --features dinov2" in capsys.readouterr().err
