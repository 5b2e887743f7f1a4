"""An export can stand in for the run that it came from, and a published network needs no pipeline."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from moediff.cli.main import main
from moediff.errors import UserError
from moediff.inference.loading import load_model, open_model
from moediff.recipes.registry import load_recipe_config, recipe_class
from tests.support.ranks import start_training
from tests.support.text import save_captioned_folder, save_tiny_pixart

LORA = """
recipe: lora
data: {kind: captioned_folder}
train: {steps: 1, global_batch_size: 2}
log: {preview_every: 0}
"""


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """`first` is a LoRA run, with live weights and its own caption length. `second` is one on top of it."""
    place = tmp_path_factory.mktemp("reopening")
    save_tiny_pixart(place / "pixart")
    save_captioned_folder(place / "images")
    (place / "lora.yaml").write_text(LORA)
    train(place, "first", "pixart", "text_encoder.max_length=10", "sample.prompts=[snow]", "sample.steps=3")
    train(place, "second", "first")
    for kind in ("pipeline", "model"):
        assert main(["export", str(place / "first"), "--out", str(place / kind), "--format", kind]) == 0
    return place


def overrides(place, run, base):
    return [f"output_dir={place / run}", f"base.path={place / base}", f"data.path={place / 'images'}"]


def train(place, run, base, *more, exits=0):
    arguments = ["--config", str(place / "lora.yaml"), *overrides(place, run, base), *more]
    with start_training(1, place, arguments) as started:
        return started.expect(exits)


def recipe(place, base, *more):
    config = load_recipe_config(str(place / "lora.yaml"), [*overrides(place, "unused", base), *more], print)
    return recipe_class("lora").from_config(config)


@pytest.mark.parametrize("kind", ["pipeline", "model"])
def test_an_export_reopens_as_its_run(place, kind):
    run, export = open_model(place / "first"), open_model(place / kind)
    assert (export.checksum, export.weights, export.step) == (run.checksum, "live", 1)
    assert (export.usage.sample, export.usage.text_encoder.max_length) == (run.usage.sample, 10)
    assert export.usage.vae.path == str(place / ("pipeline" if kind == "pipeline" else "pixart"))
    torch.testing.assert_close(export.constants, run.constants, rtol=0, atol=0)


def test_a_run_resumes_on_the_export_of_its_base_but_not_on_another_architecture(place):
    assert "Resuming from" in train(place, "second", "pipeline", "train.steps=2")

    config = shutil.copytree(place / "model", place / "stretched") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"interpolation_scale": 7}))
    assert "interpolation_scale was" in train(place, "second", "stretched", "train.steps=3", exits=2)
    with pytest.raises(UserError, match="interpolation_scale was"):
        load_model(place / "second", base=place / "stretched")


def test_a_pixart_alone_takes_its_encoders_from_the_config(place):
    shutil.copytree(place / "pixart/transformer", place / "alone/transformer")
    encoders = [f"vae.path={place / 'pixart/vae'}", f"text_encoder.path={place / 'pixart'}"]
    alone, whole = recipe(place, "alone", *encoders), recipe(place, "pixart")
    assert alone.config.base.checksum == whole.config.base.checksum
    assert (alone.config.objective, alone.config.vae.fingerprint) == (
        whole.config.objective,
        whole.config.vae.fingerprint,
    )
    with pytest.raises(UserError, match="vae"):
        recipe(place, "alone", encoders[1])


@pytest.mark.parametrize(
    "part", ["tools/export-version-1/transformer", "inference/unet-export-version-1/unet"]
)
def test_a_network_of_ours_alone_is_not_guessed_at(part):
    with pytest.raises(UserError, match="does not say what it was trained to predict"):
        open_model(Path(__file__).parents[1] / part)


def test_a_student_is_no_base(place):
    notes = shutil.copytree(place / "model", place / "student") / "moediff.json"
    notes.write_text(notes.read_text().replace('"solver": "ddim"', '"solver": "lcm"'))
    with pytest.raises(UserError, match="would undo its distillation"):
        recipe(place, "student")


def test_the_log_tells_the_size_of_the_images(place):
    assert "3×16×16\n" in (place / "first/train.log").read_text()
