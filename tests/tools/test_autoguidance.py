"""Guidance by a weaker model, in `moediff sample` and in the pipelines; with the interval and the SDE."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from moediff import MoEDiffPipeline
from moediff.checkpoint.writer import Piece
from moediff.cli.main import main
from moediff.config.section import validate
from moediff.convert.export_notes import write_network
from moediff.diffusion.sampling import numbered_noises
from moediff.errors import UserError
from moediff.families.base.stored import Usage
from moediff.inference.generation import as_images
from moediff.inference.loading import load_model, open_model
from moediff.inference.pipeline import pipeline_of
from moediff.inference.prompt_pipeline import MoEDiffPromptPipeline
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.tools.importing.run_folder import write_run
from tests.support.lora import noise, random_dit
from tests.support.runs import tiny_config
from tests.support.text import save_tiny_pixart, save_tiny_sd
from tests.support.vae import save_small_vae

LATENTS = "model.in_channels=4", "data.kind=synthetic"
UNCONDITIONAL = Path(__file__).parents[1] / "inference/unet-export-version-1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A DiffMoE without a null label. Each checkpoint has weights and thresholds of its own."""
    run = tmp_path_factory.mktemp("autoguidance") / "run"
    no_null = "model.class_dropout_prob=0", "sample.guidance=1"
    recipe = DenoisingRecipe.from_config(tiny_config(run, "diffmoe", "model.depth=2", *no_null))
    for step in 2, 5, 40, 64:
        pieces = []
        for name, shape in recipe.network.shapes.items():
            values = noise(name, 0, int(np.prod(shape)), seed=step)
            pieces.append(
                Piece(f"weights/{name}", shape, 0, values / 5 + 0.5 if "threshold" in name else values)
            )
        write_run(run.with_name(str(step)), recipe.config, recipe.network, step, pieces)
        shutil.copytree(run.with_name(str(step)), run, dirs_exist_ok=True)
    return run


def checkpoint(run, step):
    return run / f"checkpoints/step-{step:08d}"


def sample(source, out, *options):
    return main(list(map(str, ["sample", source, "--out", out, "--num", 2, "--steps", 2, *options])))


def images(out):
    return np.load(out / "samples.npz")["arr_0"]


def recorded(out):
    return json.loads((out / "settings.json").read_text())


def message(capsys):
    return " ".join(capsys.readouterr().err.split())


def with_usage(stored, **sections):
    return replace(stored, usage=validate(Usage, sections))


def with_other_weights(stored):
    return replace(stored, read=lambda name, start, stop: 0.9 * stored.read(name, start, stop))


@torch.no_grad()
def test_the_runs_early_checkpoint_guides_with_the_label_and_its_own_thresholds(run, tmp_path):
    model, guide, labels = load_model(run), load_model(checkpoint(run, 5)), torch.tensor([0, 1])
    x = next(numbered_noises(0, [0, 1], (1, 8, 8), torch.device("cpu")))
    for t in 1000.0, 500.0:
        strong, weak = (each(x, torch.full((2,), t), labels).sample[:, :1] for each in (model, guide))
        x = x - 0.5 * (weak + 2 * (strong - weak))

    assert sample(run, tmp_path, "--autoguidance") == 0
    assert np.array_equal(images(tmp_path), as_images(x, None))
    assert (recorded(tmp_path)["guidance"], recorded(tmp_path)["guide"]["step"]) == (2, 5)


def test_a_folder_resumes_only_with_the_same_guide_and_interval(run, tmp_path, capsys):
    out, interval = tmp_path / "out", ["--guidance-interval", 0, 0.7]
    assert sample(run, out, "--autoguidance", *interval) == 0
    moved = shutil.copytree(checkpoint(run, 5), tmp_path / "moved")
    assert sample(run, out, "--guide", moved, *interval, "--num", 3) == 0
    for options, change in (
        (["--guide", checkpoint(run, 2), *interval], "guide was {'step': 5"),
        (["--autoguidance"], "guidance_interval was [0.0, 0.7] and is now None"),
        (["--guidance", 1], "'} and is now None"),
    ):
        assert sample(run, out, *options, "--num", 3) == 2
        assert change in message(capsys)


def test_each_checkpoint_of_a_sweep_has_its_own_guide(run, tmp_path, capsys):
    assert sample(run, tmp_path / "all", "--checkpoints", "all", "--autoguidance") == 0
    guides = {recorded(out)["step"]: recorded(out)["guide"]["step"] for out in (tmp_path / "all").iterdir()}
    assert guides == {5: 2, 40: 2, 64: 5}

    assert sample(checkpoint(run, 40), tmp_path / "one", "--autoguidance") == 0
    assert np.array_equal(images(tmp_path / "one"), images(tmp_path / "all/step-00000040-guidance-2"))

    assert sample(run, tmp_path / "named", "--checkpoints", "all", "--guide", checkpoint(run, 5)) == 0
    assert sorted(recorded(out)["step"] for out in (tmp_path / "named").iterdir()) == [2, 40, 64]


def test_options_that_would_have_no_effect_are_refused(run, tmp_path, capsys):
    late = shutil.copytree(run, tmp_path / "late", ignore=shutil.ignore_patterns("step-0000000?"))
    for source, options, wanted in (
        (late, ["--autoguidance"], "Train with checkpoint.keep_steps=[4]"),
        (UNCONDITIONAL, ["--autoguidance"], "has none. Name a weaker model with --guide"),
        (run, ["--guide", run], "has the model's own weights"),
        (run, ["--autoguidance", "--guidance", 1], "--autoguidance would have no effect"),
        (run, ["--guidance-interval", 0, 0.7], "--guidance-interval would have no effect"),
    ):
        assert sample(source, tmp_path / "out", *options) == 2
        assert wanted in message(capsys)
    assert not (tmp_path / "out").exists()


def test_a_guide_that_does_not_fit_is_refused(tmp_path, capsys):
    vae, other_vae = (str(save_small_vae(tmp_path / f"vae-{seed}", seed)) for seed in (0, 1))
    latent = random_dit("dense", *LATENTS, "model.num_classes=10")
    model = replace(with_usage(latent, vae={"path": vae}), class_names=list("abcdefghij"))
    write_network(model, tmp_path / "model")
    weaker = with_other_weights(model)

    def resized(**arguments):
        return replace(weaker, network=weaker.network.with_arguments(**arguments))

    guides = {
        "sample shape is 4×4×4, not 4×8×8": resized(input_size=4),
        "one of 3 classes, not one of 10": replace(resized(num_classes=3), class_names=None),
        "class 0 was 'a' and is now 'j'": replace(weaker, class_names=list("jihgfedcba")),
        "kind is diffmoe_flow": with_usage(weaker, vae={"path": vae}, objective={"kind": "diffmoe_flow"}),
        "timesteps is 1, not 1000": with_usage(
            weaker, vae={"path": vae}, objective={"num_train_timesteps": 1}
        ),
        "a consistency model": with_usage(weaker, vae={"path": vae}, sample={"solver": "lcm"}),
        "it has another VAE": with_usage(weaker, vae={"path": other_vae}),
        "scales the latents differently": with_usage(weaker, vae={"path": vae, "scaling": 2}),
    }
    for number, (wanted, guide) in enumerate(guides.items()):
        write_network(guide, tmp_path / str(number))
        assert sample(tmp_path / "model", tmp_path / "out", "--guide", tmp_path / str(number)) == 2
        assert wanted in message(capsys)

    small = random_dit("promoe_tc", *LATENTS, "model.num_classes=10", "model.hidden_size=12")
    pipeline_of(with_usage(small, vae={"path": vae}, objective={"shift": 3})).save_pretrained(
        tmp_path / "small"
    )
    assert sample(tmp_path / "model", tmp_path / "out", "--guide", tmp_path / "small", "--width", 8) == 0


def test_an_unconditional_model_can_be_guided(tmp_path):
    write_network(with_other_weights(open_model(UNCONDITIONAL)), tmp_path / "guide")
    assert sample(UNCONDITIONAL, tmp_path / "sweep", "--guide", tmp_path / "guide", "--guidance", 1, 2) == 0
    assert sample(UNCONDITIONAL, tmp_path / "plain") == 0
    off, on = map(images, sorted((tmp_path / "sweep").iterdir()))
    assert np.array_equal(off, images(tmp_path / "plain"))
    assert not np.array_equal(off, on)


def test_the_pipeline_draws_what_the_command_draws(run, tmp_path):
    options = "--guidance-interval", 0.3, 0.7, "--solver", "sde", "--steps", 3
    assert sample(run, tmp_path, "--autoguidance", *options) == 0
    pipeline, guide = (pipeline_of(open_model(checkpoint(run, step))) for step in (64, 5))
    call = {"guidance_interval": (0.3, 0.7), "solver": "sde", "num_inference_steps": 3, "output_type": "np"}
    assert np.array_equal(
        np.round(255 * pipeline([0, 1], guide=guide, seed=0, **call).images), images(tmp_path)
    )

    for arguments, wanted in (
        ({"guide": pipeline}, "has the model's own weights"),
        ({"guide": str(run)}, "guide should be a pipeline"),
        ({"guide": guide, "guidance_scale": 1}, "the guide would have no effect"),
        ({"guidance_interval": (0, 0.7)}, "the guidance_interval would have no effect"),
        ({"guide": MoEDiffPipeline(guide.transformer, objective={"kind": "edm"})}, "kind is edm, not flow"),
        ({"guide": pipeline_of(open_model(checkpoint(run, 2))).to(torch.bfloat16)}, "device and dtype"),
    ):
        with pytest.raises(UserError, match=wanted):
            pipeline([0], **arguments)


def test_a_text_models_guide_gets_its_captions(tmp_path, capsys):
    stored = open_model(save_tiny_pixart(tmp_path / "pixart"))
    write_network(with_other_weights(stored), tmp_path / "guide")
    prompts = "--prompt", "a fox", "--prompt", "snow"
    assert sample(tmp_path / "pixart", tmp_path / "out", *prompts, "--guide", tmp_path / "guide") == 0

    pipeline, guide = map(MoEDiffPromptPipeline.of, (stored, open_model(tmp_path / "guide")))
    call = {"seed": 0, "num_inference_steps": 2, "output_type": "np"}
    guided = pipeline(["a fox", "snow"], guide=guide, **call).images
    assert np.array_equal(np.round(255 * guided), images(tmp_path / "out"))
    at_zero = pipeline("a fox", guide=guide, guidance_scale=0, **call).images
    assert np.array_equal(at_zero, guide("a fox", guidance_scale=1, **call).images)

    with pytest.raises(UserError, match="Give only one"):
        pipeline("a fox", guide=guide, negative_prompt="snow")
    assert (
        sample(tmp_path / "pixart", tmp_path / "no", *prompts, "--guide", save_tiny_sd(tmp_path / "sd")) == 2
    )
    assert "it has another text encoder" in message(capsys)


def test_the_best_checkpoint_is_guided_by_its_own_run(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "best").symlink_to(checkpoint(Path(), 40))
    for name, source in ("link", copy / "best"), ("folder", checkpoint(run, 40)):
        assert sample(source, tmp_path / name, "--autoguidance") == 0
    np.testing.assert_array_equal(images(tmp_path / "link"), images(tmp_path / "folder"))
