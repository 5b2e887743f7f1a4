"""The main job on real input: photographs and Stable Diffusion's VAE, on two ranks at ZeRO-3 and EP 2."""

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from moediff.cli.main import main
from tests.support.hub import require_model
from tests.support.ranks import Ranks
from tests.support.runs import logged_metrics

pytestmark = pytest.mark.thorough

# The corner of a region in each of scikit-learn's photographs: a pale sky over a lake, and an orange flower.
REGIONS = {"china": (0, 330), "flower": (120, 220)}
CROPS, CROP_SIZE, MAX_SHIFT = 16, 128, 64
MODEL = ["model.input_size=8", "model.depth=4", "model.hidden_size=64", "model.num_heads=2"]
TRAINING = [
    *("train.steps=120", "train.global_batch_size=16", "train.routing_group_size=16"),
    *("optimizer.lr=3e-3", "ema.decay=0.9", "validation.samples=0", "log.every=1", "log.preview_every=0"),
    *("parallel.zero_stage=3", "parallel.expert_parallel=2", "data.workers=0"),
]


def save_crops(folder):
    """One class for each photograph. Returns the classes' mean colours."""
    random, colours = np.random.default_rng(0), []
    for name, corner in REGIONS.items():
        photograph = load_sample_image(f"{name}.jpg")
        corners = corner + random.integers(MAX_SHIFT, size=(CROPS, 2))
        crops = [photograph[top : top + CROP_SIZE, left : left + CROP_SIZE] for top, left in corners]
        (folder / name).mkdir(parents=True)
        for number, crop in enumerate(crops):
            Image.fromarray(crop).save(folder / name / f"{number}.jpg")
        colours.append(np.mean(crops, axis=(0, 1, 2)))
    return np.array(colours)


def on_two_ranks(folder, *arguments):
    with Ranks(2, folder, main, list(map(str, arguments))) as ranks:
        return ranks.expect(0, 0, timeout=400)


def test_photographs_are_cached_learned_and_sampled(tmp_path):
    vae = require_model("stabilityai/sd-vae-ft-mse", "config.json", "diffusion_pytorch_model.safetensors")
    colours, cache, run = save_crops(tmp_path / "images"), tmp_path / "cache", tmp_path / "run"
    config = "--config", "promoe_xl", f"vae.path={vae}", *MODEL

    images = "data.kind=folder", f"data.path={tmp_path / 'images'}"
    on_two_ranks(tmp_path, "cache", *config, *images, "--out", cache)
    log = on_two_ranks(tmp_path, "train", *config, f"data.path={cache}", f"output_dir={run}", *TRAINING)
    on_two_ranks(tmp_path, "sample", run, "--out", tmp_path / "samples", "--num", 12, "--steps", 20)

    assert "fused_cpu" in log
    losses = [row["loss"] for row in logged_metrics(run)]
    assert np.mean(losses[-20:]) < 0.7 * np.mean(losses[:5])
    with np.load(tmp_path / "samples" / "samples.npz") as samples:
        pixels, labels = samples["arr_0"], samples["arr_1"]
    assert pixels.shape == (12, 64, 64, 3)
    assert set(labels) == {0, 1}
    distances = np.linalg.norm(pixels.mean(axis=(1, 2))[:, None] - colours, axis=2)
    assert distances.argmin(axis=1).tolist() == labels.tolist()
