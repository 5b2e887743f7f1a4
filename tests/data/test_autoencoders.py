"""Autoencoders other than Stable Diffusion's: their scaling, measured statistics, and whole runs on them."""

import json
import logging
import shutil
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

import moediff
from moediff.cli.main import main
from moediff.data.cache.manifest import read_manifest, write_json
from moediff.data.config import VaeConfig
from moediff.data.encoders.vae import load_vae
from moediff.data.stream import collate
from moediff.errors import UserError
from moediff.inference.exporting import write_export
from moediff.inference.loading import open_model
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from tests.support.images import png, save_images
from tests.support.published import save_tiny_hidream
from tests.support.ranks import start_training
from tests.support.runs import TINY
from tests.support.text import save_run, save_tiny_pixart, save_tiny_sdxl
from tests.support.vae import LATENT_STATISTICS, save_small_dc_ae, save_small_vae

SD = 0.18215
IMAGES = 20  # Two shards.
MEAN, STD = np.linspace(-1, 1, 32).tolist(), np.linspace(0.5, 3, 32).tolist()
MEASURED = "vae.statistics=measured"
CHANNELS = {"per_channel": 32, "dc_ae": 32, "flux": 16}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds `images`, and three autoencoders from 16×16 pixels to 4×4 latents, each with a cache."""
    home = tmp_path_factory.mktemp("autoencoders")
    save_images(home / "images", IMAGES)
    statistics = {"latents_mean": MEAN, "latents_std": STD}
    save_small_vae(home / "per_channel", scaling=SD, levels=3, latent_channels=32, **statistics)
    save_small_vae(home / "flux", scaling=0.3611, levels=3, latent_channels=16, shift_factor=0.1159)
    save_small_dc_ae(home / "dc_ae")
    for name in CHANNELS:
        make_cache(home, name, home / f"{name}-cache")
    return home


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("moediff"), "propagate", True)
    return caplog


def settings(home, name):
    model = f"model.in_channels={CHANNELS[name]}", "model.input_size=4", "model.patch_size=1", "model.depth=2"
    return [
        *model,
        f"vae.path={home / name}",
        "data.kind=folder",
        f"data.path={home}/images",
        "output_dir=no",
    ]


def cached(folder):
    return ["data.kind=cache", f"data.path={folder}"]


def make_cache(home, name, out, *overrides):
    assert main(["cache", "--config", str(TINY), "--out", str(out), *settings(home, name), *overrides]) == 0
    return out


def recipe(home, name, *overrides):
    return make_recipe(load_recipe_config(str(TINY), [*settings(home, name), *overrides], print))


def diffusers_own(folder):
    name = json.loads((folder / "config.json").read_text())["_class_name"]
    return getattr(diffusers, name).from_pretrained(folder, low_cpu_mem_usage=False).requires_grad_(False)


def moments(module, images):
    encoded = module.encode(images)
    if isinstance(module, diffusers.AutoencoderDC):
        return encoded.latent, torch.zeros_like(encoded.latent)
    return encoded.latent_dist.mean, encoded.latent_dist.std


def per_channel(values):
    return torch.tensor(values).view(1, -1, 1, 1)


# From the model's latents to the VAE's, as in REPA-E's code and in Sana's and FLUX's pipelines.
UNSCALED = {
    "per_channel": lambda latents: latents * per_channel(STD) + per_channel(MEAN),
    "dc_ae": lambda latents: latents / 0.41407,
    "flux": lambda latents: latents / 0.3611 + 0.1159,
}


def all_examples(recipe):
    return collate([recipe.data.read(index, None, 0) for index in range(IMAGES)])


@pytest.mark.parametrize("name", CHANNELS)
def test_latents_are_scaled_as_their_authors_do_it_from_images_and_from_a_cache(home, name):
    online, module = recipe(home, name), diffusers_own(home / name)
    mean, std = moments(module, all_examples(online)["data"])
    noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(0))
    for one in online, recipe(home, name, *cached(home / f"{name}-cache")):
        latents = one.clean_samples(all_examples(one) | {"latent_noise": noise})
        torch.testing.assert_close(UNSCALED[name](latents), mean + std * noise, rtol=0, atol=1e-4)
        expected = module.decode(UNSCALED[name](latents)).sample
        torch.testing.assert_close(one.data.vae.decode(latents), expected, rtol=0, atol=1e-4)


def test_a_scaling_factor_goes_only_with_the_std_that_it_was_chosen_for(home, tmp_path):
    playground = (
        f"vae.path={save_small_vae(tmp_path, scaling=0.5, **LATENT_STATISTICS)}",
        "model.in_channels=4",
    )
    for name, overrides, scaling in [
        ("flux", playground, 0.5),
        ("flux", (*playground, "vae.latents_std=[1,2,3,4]"), 1),
        ("dc_ae", [f"vae.latents_std={STD}"], 1),
        ("per_channel", ["vae.latents_std=[]"], SD),
        ("per_channel", ["vae.scaling=0.5"], 0.5),
    ]:
        assert recipe(home, name, *overrides).config.vae.scaling == scaling


def test_a_stored_pipeline_keeps_the_scaling_that_diffusers_gives_it(home, tmp_path):
    pipeline = save_tiny_sdxl(tmp_path / "sdxl")
    save_small_vae(pipeline / "vae", scaling=SD, **LATENT_STATISTICS)
    for recipe_name in "denoise", "lora":
        (config := tmp_path / "config.yaml").write_text(
            f"recipe: {recipe_name}\noutput_dir: unused\ninit_from: {pipeline}\n"
            "data: {kind: captioned_digits}\ntrain: {steps: 1, global_batch_size: 4}"
        )
        assert make_recipe(load_recipe_config(str(config), [], print)).data.vae.scaling == SD


def test_a_run_that_began_with_both_factors_keeps_them_and_a_presets_scaling_is_pointed_out(
    home, tmp_path, log
):
    run = f"output_dir={tmp_path / 'run'}"
    began = recipe(home, "per_channel", run, f"vae.scaling={SD}")
    assert "This one needs 1.0, which a new run gets with vae.scaling=null" in log.text
    save_run(began)
    assert recipe(home, "per_channel", run).config.vae == began.config.vae


def test_a_cache_made_for_both_factors_serves_new_runs_and_those_that_began_on_it(home, tmp_path):
    out, run = make_cache(home, "per_channel", tmp_path / "cache", f"vae.scaling={SD}"), tmp_path / "run"
    save_run(recipe(home, "per_channel", *cached(out), f"output_dir={run}", f"vae.scaling={SD}"))
    make_cache(home, "per_channel", out)
    assert recipe(home, "per_channel", *cached(out)).data.vae.scaling == 1
    assert recipe(home, "per_channel", *cached(out), f"output_dir={run}").data.vae.scaling == SD
    with pytest.raises(UserError, match=f"was made for a scaling of {SD}, not 0.5"):
        recipe(home, "per_channel", *cached(out), "vae.scaling=0.5")


def test_a_model_that_does_not_fit_gets_the_values_to_set(home, tmp_path):
    vae = save_small_vae(tmp_path, scaling=SD, levels=5, latent_channels=32)
    cure = "model.in_channels=32 model.input_size=16 model.patch_size=1 vae.scaling=null"
    with pytest.raises(UserError, match=f"latents of 32 channels, but model.in_channels is 16.\n.*{cure}"):
        recipe(home, "flux", f"vae.path={vae}")
    assert recipe(home, "flux", f"vae.path={vae}", *cure.split()).data.source.model.image_shape[1] == 256
    with pytest.raises(UserError, match="A trained model needs the VAE that it was trained with"):
        load_vae(VaeConfig(path=str(vae)))[0].decode(torch.zeros(1, 4, 2, 2))


@pytest.mark.parametrize("name", CHANNELS)
def test_measured_statistics_are_those_of_all_latents_plain_and_mirrored(home, name):
    images = all_examples(recipe(home, name))["data"]
    means, stds = moments(diffusers_own(home / name), torch.cat([images, images.flip(-1)]))
    means, stds = (part.double().transpose(0, 1).flatten(1).numpy() for part in (means, stds))

    measured = recipe(home, name, MEASURED, *cached(home / f"{name}-cache"))

    shift = 0.1159 if name == "flux" else 0
    np.testing.assert_allclose(measured.config.vae.latents_mean, means.mean(1) - shift, rtol=0, atol=1e-5)
    variance = means.var(1) + (stds**2).mean(1)
    np.testing.assert_allclose(measured.config.vae.latents_std, np.sqrt(variance), rtol=1e-5)
    centre = torch.tensor(means.mean(1), dtype=torch.float32).view(1, -1, 1, 1)
    spread = per_channel(np.sqrt(variance).tolist())
    latents = measured.data.vae.latents(centre, spread, torch.ones(1))
    torch.testing.assert_close(latents, torch.ones_like(latents), rtol=0, atol=1e-4)


def test_one_config_with_measured_statistics_serves_both_commands_and_an_older_cache(home, tmp_path):
    keys = MEASURED, "vae.scaling=1"
    out = make_cache(home, "dc_ae", tmp_path / "cache", *keys)
    manifest = read_manifest(out)
    assert manifest == read_manifest(home / "dc_ae-cache")

    write_json(out / "manifest.json", manifest.model_copy(update={"statistics": None}))
    with pytest.raises(UserError, match=r"has no statistics of latents\. Repeat its `moediff cache`"):
        recipe(home, "dc_ae", *keys, *cached(out))
    shards = [path.stat().st_ino for path in sorted(out.glob("shard-*"))]
    assert read_manifest(make_cache(home, "dc_ae", out, *keys)) == manifest
    assert [path.stat().st_ino for path in sorted(out.glob("shard-*"))] == shards


def test_a_run_keeps_its_measured_statistics_when_an_image_is_fixed(home, tmp_path):
    images = shutil.copytree(home / "images", tmp_path / "images")
    (images / "ant/001.png").write_text("")
    out = make_cache(home, "dc_ae", tmp_path / "cache", f"data.path={images}")
    run = f"output_dir={tmp_path / 'run'}"
    save_run(began := recipe(home, "dc_ae", MEASURED, *cached(out), run))
    (images / "ant/001.png").write_bytes(png(1))
    make_cache(home, "dc_ae", out, f"data.path={images}")
    assert recipe(home, "dc_ae", MEASURED, *cached(out), run).config.vae == began.config.vae
    assert recipe(home, "dc_ae", MEASURED, *cached(out)).config.vae != began.config.vae


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "takes the statistics from a cache. Make one"),
        ([f"vae.scaling={SD}"], "Set vae.scaling=1"),
        (["data.kind=cache", "data.path={home}/dc_ae-cache", "vae.latents_std=[]"], "Remove vae.statistics"),
    ],
)
def test_measuring_that_cannot_work_is_refused(home, overrides, message):
    with pytest.raises(UserError, match=message):
        recipe(home, "dc_ae", MEASURED, *(each.format(home=home) for each in overrides))


@pytest.mark.parametrize(
    ("save_pipeline", "name", "message"),
    [
        (save_tiny_pixart, "dc_ae", "its VAE is no AutoencoderKL"),
        (save_tiny_pixart, "flux", "its VAE shifts the latents"),
        (save_tiny_sdxl, "per_channel", "to 4 channels only"),
        (save_tiny_hidream, "dc_ae", "its VAE has no shift_factor"),
    ],
)
def test_diffusers_pipelines_that_cannot_decode_the_latents_are_refused(
    home, tmp_path, save_pipeline, name, message
):
    stored = open_model(save_pipeline(tmp_path / "pipeline"))
    usage = stored.usage.model_copy(update={"vae": VaeConfig(path=str(home / name))})
    with pytest.raises(UserError, match=message):
        write_export(replace(stored, usage=usage), tmp_path / "export", "pipeline")


def train(home, name, run, *overrides, exits=0):
    arguments = [*settings(home, name), *cached(home / f"{name}-cache"), f"output_dir={run}", *overrides]
    with start_training(1, run.parent, ["--config", str(TINY), *arguments]) as started:
        return started.expect(exits)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "keys"), [("per_channel", []), ("dc_ae", []), ("dc_ae", [MEASURED])])
def test_a_run_resumes_and_all_its_exports_decode_as_diffusers_does(home, tmp_path, name, keys):
    run, unscaled = tmp_path / "run", UNSCALED[name]
    train(home, name, run, *keys, "train.steps=1")
    train(home, name, run, *keys, "train.steps=2", "log.preview_every=2")
    assert any((run / "previews").iterdir())
    if keys:
        mean, std = map(per_channel, read_manifest(home / f"{name}-cache").statistics.model_dump().values())
        unscaled = lambda latents: latents * std + mean  # noqa: E731
        assert "vae.latents_std was" in train(home, name, run, *keys, f"vae.latents_std={STD}", exits=2)

    for kind in "pipeline", "model":
        assert main(["export", str(run), "--format", kind, "--out", str(tmp_path / kind)]) == 0
    pipeline = moediff.MoEDiffPipeline.from_pretrained(tmp_path / "pipeline")
    latents = pipeline([0, 1], seed=0, output_type="latent").images
    decoded = diffusers_own(home / name).decode(unscaled(latents)).sample
    expected = (127.5 * decoded.clamp(-1, 1) + 127.5).permute(0, 2, 3, 1)
    found = [np.stack(pipeline([0, 1], seed=0).images)]
    for source in run, tmp_path / "pipeline", tmp_path / "model":
        out = tmp_path / f"samples-of-{source.name}"
        assert main(["sample", str(source), "--num", "2", "--out", str(out)]) == 0
        found.append(np.load(out / "samples.npz")["arr_0"])
    for images in found:
        np.testing.assert_allclose(images, expected, rtol=0, atol=0.51)

    # An export has the statistics without the key that asked for them, and still suits the run's cache.
    (config := tmp_path / "further.yaml").write_text(
        f"init_from: {tmp_path / 'pipeline'}\noutput_dir: unused\ntrain: {{steps: 1, global_batch_size: 4}}"
    )
    further = make_recipe(load_recipe_config(str(config), cached(home / f"{name}-cache"), print))
    torch.testing.assert_close(further.data.vae.unscaled(latents), unscaled(latents))
