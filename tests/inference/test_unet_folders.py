"""Unconditional UNets to and from diffusers' folders, and the real google/ddpm-cifar10-32."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMPipeline, DDPMScheduler, DiffusionPipeline, UNet2DModel

from moediff.checkpoint.pretrained import INDEX_FILE, WEIGHTS_FILE
from moediff.cli.main import main
from moediff.diffusion.sampling import sample
from moediff.errors import UserError
from moediff.inference.generation import with_overrides
from moediff.inference.loading import open_model
from moediff.recipes.denoise.pixel import PixelRecipe
from tests.support.hub import require_model
from tests.support.pixel import PLAIN_UNET, pixel_config, save_untrained
from tests.support.plain import assert_same_updates, train_plainly
from tests.support.ranks import run_on_ranks
from tests.support.runs import run_recipe

GOOGLE = "google/ddpm-cifar10-32"
VERSION_1 = Path(__file__).with_name("unet-export-version-1")
LOADING = {"low_cpu_mem_usage": False}


def ours(stored, count=2, **overrides):
    """Images in [0, 1], from the random numbers that diffusers draws with seed 0."""
    generator, model = torch.Generator().manual_seed(0), stored.load()
    noises = (torch.randn(count, *stored.network.sample_shape, generator=generator) for _ in range(1001))
    settings = with_overrides(stored.usage.sample, overrides)
    samples = sample(lambda x, t, _: model(x, t).sample, noises, {}, None, stored.usage.objective, settings)
    return (samples / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy()


def theirs(pipeline, steps, count=2, **options):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return pipeline(count, generator, num_inference_steps=steps, output_type="np", **options).images


def exported(tmp_path, *overrides):
    run = save_untrained(tmp_path / "run", *overrides)
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == 0
    before, after = open_model(run), open_model(tmp_path / "export")
    assert (after.usage, after.checksum, after.step) == (before.usage, before.checksum, 1)
    np.testing.assert_array_equal(ours(after), ours(before))
    return before, tmp_path / "export"


@pytest.fixture
def google():
    return require_model(GOOGLE, INDEX_FILE, "config.json", "scheduler_config.json", WEIGHTS_FILE)


def test_the_real_model_samples_as_in_diffusers(google):
    stored = open_model(GOOGLE)
    settings = stored.usage.sample
    assert (settings.solver, settings.steps, settings.clip) == ("ddpm", 1000, True)
    pipeline = DDIMPipeline.from_pretrained(google, **LOADING)
    want = theirs(pipeline, 4, count=1, use_clipped_model_output=True)
    np.testing.assert_allclose(ours(stored, count=1, solver="ddim", steps=4), want, rtol=0, atol=1e-4)
    assert want.std() > 0.05


def google_recipe(run):
    settings = ["train.steps=2", "train.global_batch_size=2", "optimizer.lr=0.1", "optimizer.lr_scaling=none"]
    settings += ["optimizer.name=sgd", "optimizer.warmup_steps=0", "ema.warmup=false", "ema.decay=0.5"]
    settings += ["data.kind=digits", "data.path=null", "data.workers=0", "log.preview_every=0"]
    return PixelRecipe.from_config(
        pixel_config(run, f"init_from={GOOGLE}", "parallel.zero_stage=3", *settings, name="ddpm_cifar10")
    )


def fine_tune(cluster, folder):
    run_recipe(google_recipe(folder / "run"), cluster)


@pytest.mark.slow
def test_the_real_model_fine_tunes_at_zero_3(google, tmp_path):
    run_on_ranks(fine_tune, 2, tmp_path, timeout=600)
    # Some updates are so small that the rounding of their weights shows.
    assert_same_updates(tmp_path / "run", train_plainly(google_recipe("unused"), group=1), idle=("",))
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    pipeline = DiffusionPipeline.from_pretrained(tmp_path / "export", **LOADING)
    want = theirs(pipeline, 2, count=1, use_clipped_model_output=True)
    np.testing.assert_allclose(ours(open_model(tmp_path / "run"), count=1, steps=2), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        (["sample.eta=0.5"], {"eta": 0.5, "use_clipped_model_output": True}),
        (
            ["sample.solver=ddpm", "objective.prediction=velocity", "objective.beta_schedule=scaled_linear"],
            {},
        ),
    ],
)
def test_a_plain_unet_export_samples_the_same_in_diffusers(tmp_path, overrides, options):
    stored, folder = exported(tmp_path, *PLAIN_UNET, "sample.steps=5", *overrides)
    assert "moediff" not in (folder / "model_index.json").read_text()
    pipeline = DiffusionPipeline.from_pretrained(folder, **LOADING)
    assert type(pipeline.unet) is UNet2DModel
    np.testing.assert_allclose(ours(stored), theirs(pipeline, 5, **options), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        ["augment_probability=0.1"],
        [*PLAIN_UNET, "objective.time_input=fraction"],
        [*PLAIN_UNET, "model.output_norm_groups=1"],
    ],
)
def test_diffusers_cannot_load_what_it_would_get_wrong(tmp_path, overrides):
    _, folder = exported(tmp_path, *overrides)
    with pytest.raises(AttributeError, match="MoEDiffUNetExport"):
        DiffusionPipeline.from_pretrained(folder, **LOADING)
    with pytest.raises(ValueError, match=r"PixelUNet.* cannot be loaded|expected.*scheduler"):
        DDPMPipeline.from_pretrained(folder, **LOADING)
    with pytest.raises(ValueError, match="block_out_channels"):
        UNet2DModel.from_pretrained(folder / "unet", **LOADING)


def stock_unet(**changes):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    torch.manual_seed(0)
    return UNet2DModel(
        8, 1, **{"out_channels": 1, "layers_per_block": 1, "norm_num_groups": 2, **blocks, **changes}
    )


@pytest.mark.parametrize(
    ("settings", "channels"),
    [
        ({}, 1),
        ({"variance_type": "fixed_large", "clip_sample": False, "timestep_spacing": "trailing"}, 1),
        ({"variance_type": "learned_range"}, 2),
    ],
)
def test_a_diffusers_folder_samples_as_its_scheduler_says(tmp_path, settings, channels):
    pipeline = DDPMPipeline(stock_unet(out_channels=channels), DDPMScheduler(10, beta_end=0.3, **settings))
    pipeline.save_pretrained(tmp_path)
    np.testing.assert_allclose(ours(open_model(tmp_path)), theirs(pipeline, 10), rtol=0, atol=1e-4)


def test_what_a_diffusers_folder_has_and_we_lack_is_named(tmp_path, capsys):
    DDIMPipeline(stock_unet(), DDIMScheduler(thresholding=True)).save_pretrained(tmp_path / "odd")
    assert (
        main(["sample", str(tmp_path / "odd"), "--out", str(tmp_path / "out"), "--num", "1", "--steps", "2"])
        == 0
    )
    assert "moediff lacks thresholding" in capsys.readouterr().out

    DDIMPipeline(stock_unet(num_class_embeds=3), DDIMScheduler()).save_pretrained(tmp_path / "labelled")
    with pytest.raises(UserError, match="it needs class labels"):
        open_model(tmp_path / "labelled")


def test_version_1_still_opens_and_later_ones_are_refused(tmp_path):
    np.testing.assert_allclose(
        ours(open_model(VERSION_1)), np.load(VERSION_1 / "images.npy"), rtol=0, atol=1e-4
    )
    notes = shutil.copytree(VERSION_1, tmp_path / "later") / "moediff.json"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match=r"has format 2.*Upgrade"):
        open_model(notes.parent)
