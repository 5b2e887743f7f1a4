import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, DiTPipeline
from safetensors.torch import load_file, save_file

from moediff import MoEDiffPipeline, build_model, load_model
from moediff.cli.main import main
from moediff.errors import UserError
from tests.support.runs import finish
from tests.support.vae import save_small_vae

VERSION_1 = Path(__file__).with_name("export-version-1")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    latents = [f"vae.path={save_small_vae(folder / 'vae')}", "vae.scaling=3", "model.in_channels=4"]
    finish(folder / "run", *latents, ranks=1)
    return folder / "run"


@pytest.fixture(scope="module")
def exported(run):
    assert main(["export", str(run), "--out", str(run.parent / "exported")]) == 0
    return run.parent / "exported"


def sampled(source, out, *arguments):
    assert main(["sample", str(source), "--out", str(out), "--num", "3", "--seed", "5", *arguments]) == 0
    return np.load(out / "samples.npz")["arr_0"]


def test_run_export_and_pipeline_give_the_same_images(run, exported, tmp_path):
    want = sampled(run, tmp_path / "run")
    pipeline = MoEDiffPipeline.from_pretrained(exported)

    assert want.shape == (3, 16, 16, 3)
    assert pipeline.vae.config.scaling_factor == 3
    assert np.array_equal(pipeline([0, 1, 2], seed=5).images, want)
    assert np.array_equal(np.round(255 * pipeline([0, 1, 2], seed=5, output_type="np").images), want)
    assert np.array_equal(sampled(exported, tmp_path / "exported"), want)
    other = pipeline([0, 1, 2], seed=5, solver="heun", guidance_scale=1, num_inference_steps=3).images
    assert np.array_equal(
        sampled(run, tmp_path / "other", "--solver", "heun", "--guidance", "1", "--steps", "3"), other
    )
    assert not np.array_equal(other, want)


def test_generators(exported):
    pipeline = MoEDiffPipeline.from_pretrained(exported)
    first, again, other = (
        pipeline(3, generator=torch.Generator().manual_seed(seed)).images for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([11], {}, "from 0 to 10"),
        (["cat"], {}, "no class named 'cat'"),
        ([], {}, "empty"),
        ([0], {"solver": "ddim"}, "Use euler"),
    ],
)
def test_pipeline_mistakes(exported, labels, options, message):
    with pytest.raises(UserError, match=message):
        MoEDiffPipeline.from_pretrained(exported)(labels, **options)


def test_load_model_reads_an_export_strictly(run, exported, tmp_path):
    torch.testing.assert_close(
        load_model(exported).state_dict(), load_model(run).state_dict(), rtol=0, atol=0
    )
    with pytest.raises(UserError, match="only the ema weights"):
        load_model(exported, weights="live")

    (file,) = shutil.copytree(exported, tmp_path / "copy").glob("transformer/*.safetensors")
    save_file({key: value for key, value in load_file(file).items() if key != "head.linear.bias"}, file)
    with pytest.raises(UserError, match=r"damaged.*head\.linear\.bias"):
        load_model(tmp_path / "copy")

    index = tmp_path / "copy" / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="Upgrade moediff"):
        load_model(tmp_path / "copy")


def test_a_moved_vae_is_accepted_and_another_is_not(run, tmp_path, capsys):
    command = ["export", str(run), "--out", str(tmp_path / "out"), "--vae"]
    assert main([*command, str(save_small_vae(tmp_path / "other", seed=1))]) == 2
    assert "is not the VAE that this run was made with" in capsys.readouterr().err
    assert main([*command, str(save_small_vae(tmp_path / "moved"))]) == 0
    assert main([*command, str(tmp_path / "moved")]) == 2
    assert "is not empty" in capsys.readouterr().err


def test_the_dit_format_names_what_does_not_fit(run, tmp_path, capsys):
    assert main(["export", str(run), "--out", str(tmp_path / "out"), "--format", "dit"]) == 2
    assert "it has experts; its objective is not ddpm" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_dense_ddpm_model_runs_in_diffusers_own_pipeline(tmp_path):
    """With 10 timesteps and 32 units, the fit of the timestep embedding is all but exact."""
    vae = AutoencoderKL.from_pretrained(save_small_vae(tmp_path / "vae"), low_cpu_mem_usage=False)
    model = build_model("dit_s", depth=2, hidden_size=32, num_heads=2, input_size=8, num_classes=2).eval()
    for name, weight in model.named_parameters():
        if name != "position_table":
            weight.detach().normal_(0, 0.15)
    objective = {"kind": "ddpm", "num_train_timesteps": 10, "beta_end": 0.2}
    ours = MoEDiffPipeline(model, vae, objective, {"solver": "ddim", "steps": 10}, {"0": "cat", "1": "dog"})
    ours.save_pretrained(tmp_path / "ours")

    assert main(["export", str(tmp_path / "ours"), "--out", str(tmp_path / "dit"), "--format", "dit"]) == 0

    reference = DiTPipeline.from_pretrained(tmp_path / "dit", low_cpu_mem_usage=False)
    x, t = torch.randn(3, 4, 8, 8), torch.tensor([0, 4, 9])
    got = reference.transformer(x, t, torch.tensor([0, 1, 1000])).sample
    torch.testing.assert_close(got, model(x, t, torch.tensor([0, 1, 2])).sample, rtol=0, atol=1e-3)

    options = {"guidance_scale": 2, "num_inference_steps": 10, "output_type": "np"}
    want = ours(["dog", "cat"], generator=torch.Generator().manual_seed(0), **options).images
    images = reference(
        reference.get_label_ids(["dog", "cat"]), generator=torch.Generator().manual_seed(0), **options
    ).images
    assert np.abs(images - want).max() < 1 / 255 < want.std() / 10


@pytest.mark.parametrize(("timesteps", "warns"), [(10, False), (1000, True)])
def test_an_inexact_fit_of_the_timestep_embedding_is_a_warning(tmp_path, capsys, timesteps, warns):
    vae = AutoencoderKL.from_pretrained(save_small_vae(tmp_path / "vae"), low_cpu_mem_usage=False)
    model = build_model("dit_s", depth=1, hidden_size=32, num_heads=2, input_size=8, num_classes=2)
    objective = {"kind": "ddpm", "num_train_timesteps": timesteps}
    MoEDiffPipeline(model, vae, objective, {"steps": 2}).save_pretrained(tmp_path / "ours")
    assert main(["export", str(tmp_path / "ours"), "--out", str(tmp_path / "dit"), "--format", "dit"]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "was fitted to within" in line)
    assert line.startswith("Warning: ") == warns


def test_version_1_still_opens_and_gives_its_images():
    """This folder stands for what users have stored. Never write it anew."""
    pipeline = MoEDiffPipeline.from_pretrained(VERSION_1)
    images = np.array(pipeline([0, 1], seed=0).images, dtype=int)
    assert np.abs(images - np.load(VERSION_1 / "images.npy")).max() <= 1
    torch.testing.assert_close(load_model(VERSION_1).state_dict(), pipeline.transformer.state_dict())
