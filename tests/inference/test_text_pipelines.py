"""Exports of text-to-image models, as diffusers itself loads and runs them."""

import logging
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
import yaml

from moediff.checkpoint.writer import Piece
from moediff.cli.main import main
from moediff.diffusion.config import FlowConfig
from moediff.errors import UserError
from moediff.families.registry import built_in_network
from moediff.inference.exporting import write_export
from moediff.inference.generation import image_maker_of
from moediff.inference.loading import open_model
from moediff.tools.importing.run_folder import write_run
from tests.support.lcm import captioned, lcm_recipe
from tests.support.text import save_captioned_folder, save_tiny_pixart, save_tiny_sd, save_tiny_sdxl

PROMPTS = ["A red fox", 'the "old" mill']
FACTORS = {"weights": 1.1, "ema": 0.9}
SAVERS = {"pixart": save_tiny_pixart, "sd": save_tiny_sd, "sdxl": save_tiny_sdxl}


def write_text_pipeline(stored, folder):
    write_export(stored, folder, "pipeline")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name, save in SAVERS.items():
        save(folder / name)
    save_captioned_folder(folder / "images")
    return folder


def changed(stored, **sections):
    usage = stored.usage
    sections = {
        name: keys and getattr(usage, name).model_copy(update=keys) for name, keys in sections.items()
    }
    return replace(stored, usage=usage.model_copy(update=sections))


def our_images(stored):
    generator = torch.Generator().manual_seed(0)
    noises = iter(lambda: torch.randn(len(PROMPTS), *stored.network.sample_shape, generator=generator), None)
    return image_maker_of(stored, stored.load(), torch.device("cpu")).images(PROMPTS, noises)


def assert_reproduces(folder, stored, printed):
    """Called with the arguments that the export printed."""
    class_name, _, arguments = (
        printed.partition("Call this ")[2].strip().removesuffix(".").partition(" with ")
    )
    call = {
        name: yaml.safe_load(value) for name, value in (each.split("=") for each in arguments.split(", "))
    }
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    part = "transformer" if class_name.startswith("PixArt") else "unet"
    model, report = type(getattr(pipeline, part)).from_pretrained(folder / part, output_loading_info=True)
    generator = torch.Generator().manual_seed(0)
    images = pipeline(PROMPTS, generator=generator, output_type="np", **call).images
    ours = our_images(stored)

    assert type(pipeline).__name__ == class_name
    assert not any(report.values())
    torch.testing.assert_close(model.state_dict(), stored.load().state_dict(), rtol=0, atol=0)
    assert ((ours > 0) & (ours < 255)).mean() > 0.5
    assert np.abs(images * 255 - ours).max() <= 1
    return pipeline


def save_student(run, recipe):
    """A run whose live weights differ from the teacher's, and from its target's."""
    read, pieces = recipe.initial_weights(), []
    for name, weight in recipe.build_model().named_parameters():
        if weight.requires_grad:
            values = read(name, 0, weight.numel())
            pieces += [Piece(f"{kind}/{name}", weight.shape, 0, k * values) for kind, k in FACTORS.items()]
    write_run(run, recipe.config, recipe.network, 1, pieces)


@pytest.mark.parametrize(
    ("base", "overrides", "class_name"),
    [
        ("pixart", ["lcm.grid_steps=50", "text_encoder.max_length=8"], "PixArtAlphaPipeline"),
        ("pixart", ["recipe=lcm_lora", "lora.rank=2", "text_encoder.max_length=300"], "PixArtSigmaPipeline"),
        pytest.param(
            "sd", ["lcm.grid_steps=20", "sample.steps=3"], "StableDiffusionPipeline", marks=pytest.mark.slow
        ),
        pytest.param(
            "sdxl", ["recipe=lcm_lora", "lora.rank=2"], "StableDiffusionXLPipeline", marks=pytest.mark.slow
        ),
    ],
)
def test_a_student_gives_our_images(bases, tmp_path, capsys, base, overrides, class_name):
    run, out = tmp_path / "run", tmp_path / "export"
    save_student(
        run, lcm_recipe(run, bases / base, *captioned(bases / "images"), "vae.scaling=0.7", *overrides)
    )
    assert main(["export", str(run), "--out", str(out)]) == 0
    printed = " ".join("".join(capsys.readouterr()).partition("Export:")[0].split())
    pipeline = assert_reproduces(out, open_model(run, "live"), printed)

    assert (type(pipeline).__name__, type(pipeline.scheduler)) == (class_name, diffusers.LCMScheduler)
    assert pipeline.vae.config.scaling_factor == 0.7
    assert open_model(out).usage.sample.solver == "lcm"


@pytest.mark.parametrize(("prediction", "spacing"), [("noise", "trailing"), ("velocity", "leading")])
def test_an_ordinary_pixart_gives_our_guided_images(bases, tmp_path, log, prediction, spacing):
    stored = changed(
        open_model(bases / "pixart"),
        objective={"prediction": prediction, "beta_end": 0.01},
        sample={"steps": 4, "spacing": spacing},
    )
    write_text_pipeline(stored, tmp_path)
    assert type(assert_reproduces(tmp_path, stored, log.messages[-1]).scheduler) is diffusers.DDIMScheduler


@pytest.mark.slow
def test_micro_conditions_reach_the_alpha_pipeline(tmp_path, log):
    base = save_tiny_pixart(tmp_path / "base", sigma=True, sample_size=128, use_additional_conditions=True)
    stored = changed(open_model(base), sample={"solver": "lcm", "steps": 2, "guidance": 1})
    write_text_pipeline(stored, tmp_path / "export")
    assert_reproduces(tmp_path / "export", stored, log.messages[-1])


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("moediff"), "propagate", True)
    caplog.set_level(logging.INFO, "moediff")
    return caplog


def test_a_guidance_interval_is_kept_for_moediff_and_reported_for_diffusers(bases, tmp_path, log):
    write_text_pipeline(
        changed(open_model(bases / "pixart"), sample={"guidance_interval": (0, 0.7)}), tmp_path
    )
    assert "guides at every noise level" in log.text
    assert open_model(tmp_path).usage.sample.guidance_interval == (0, 0.7)


def test_what_no_pipeline_can_hold_is_refused(bases, tmp_path):
    stored = open_model(bases / "pixart")
    sized = built_in_network(
        stored.network.class_name, stored.network.architecture | {"use_additional_conditions": True}
    )
    flow = stored.usage.model_copy(update={"objective": FlowConfig()})
    refused = {
        "it has no VAE.\nExport the network alone, with --format model": changed(stored, vae=None),
        "micro-conditions at another input size than 128": replace(stored, network=sized),
        "its objective is not ddpm": replace(stored, usage=flow),
        "its timesteps are fractions": changed(stored, objective={"time_input": "fraction"}),
        "give --text-encoder": changed(stored, text_encoder={"path": None}),
    }
    for message, model in refused.items():
        with pytest.raises(UserError, match=message):
            write_text_pipeline(model, tmp_path)
    assert not any(tmp_path.iterdir())
