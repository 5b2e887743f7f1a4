"""Stored weights are read whole and as they were meant, or not at all."""

import json
import logging
import shutil

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import moediff
from moediff.checkpoint.folders import checkpoint_folder, find_checkpoint
from moediff.checkpoint.reader import Checkpoint
from moediff.checkpoint.writer import Piece, commit, write_pieces
from moediff.cli.main import main
from moediff.data.config import TextEncoderConfig, VaeConfig
from moediff.data.encoders.encodings import T5
from moediff.data.encoders.text import TextEncoder
from moediff.data.encoders.vae import load_vae
from moediff.errors import UserError
from moediff.inference.loading import open_model
from moediff.recipes.denoise.recipe import DenoisingRecipe
from tests.support.images import opened, read_all, save_images
from tests.support.lora import lora_recipe
from tests.support.ranks import start_training
from tests.support.runs import TINY, tiny_config
from tests.support.text import save_tiny_pixart
from tests.support.vae import LATENT_STATISTICS, save_small_vae

MODEL = ["model.depth=2", "model.in_channels=4", "model.moe={router: token_choice}", "train.steps=1"]


def train(folder, *arguments):
    with start_training(1, folder, list(map(str, arguments))) as started:
        return started.expect(0)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With `images`, a `vae` that has statistics, a `run` on both, and a `lora` of that."""
    home = tmp_path_factory.mktemp("strict")
    save_images(home / "images", 6)
    save_small_vae(home / "vae", **LATENT_STATISTICS)
    train(home, "--config", TINY, *MODEL, *data_of(home), f"output_dir={home / 'run'}")
    lora = f"base.path={home / 'run'}", "train.steps=1", *data_of(home)[:2], f"output_dir={home / 'lora'}"
    train(home, "--config", TINY.with_name("tiny_lora.yaml"), *lora)
    return home


def data_of(home):
    return ["data.kind=folder", f"data.path={home / 'images'}", f"vae.path={home / 'vae'}"]


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("moediff"), "propagate", True)
    caplog.set_level(logging.INFO, "moediff")
    return caplog


def rewritten(run, out, change):
    stored = Checkpoint(find_checkpoint(run))
    tensors = {key: stored.read_whole(key) for key in stored.tensors}
    change(tensors)
    folder = checkpoint_folder(out, 1)
    write_pieces(folder, 0, [Piece(key, values.shape, 0, values) for key, values in tensors.items()])
    commit(folder, 1, stored.run)
    return out


def add_bias(tensors):
    tensors["weights/blocks.1.mlp.router.bias"] = torch.ones(8)


def transpose_one(tensors):
    key = next(key for key, each in tensors.items() if key.startswith("weights/b") and len({*each.shape}) > 1)
    tensors[key] = tensors[key].mT.contiguous()


def drop_an_average(tensors):
    del tensors["ema/head.linear.bias"]


@pytest.mark.parametrize(
    ("run", "change", "message"),
    [
        ("run", add_bias, "router.bias of shape [8], and the model has no such tensor"),
        ("lora", add_bias, "router.bias of shape [8], and the model has no such tensor"),
        ("run", transpose_one, "does not fit the model that it describes"),
        ("lora", transpose_one, "does not fit the model that it describes"),
        ("run", drop_an_average, "lacks ema/head.linear.bias"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model_is_refused(home, tmp_path, capsys, run, change, message):
    run, out = str(rewritten(home / run, tmp_path / "run", change)), str(tmp_path / "out")
    for command in ["sample", run, "--num", "1"], ["export", run], ["export", run, "--format", "model"]:
        assert main([*command, "--out", out]) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(UserError):
        moediff.load_model(run)
    assert not (tmp_path / "out").exists()


def add_tensor(folder, name):
    (file,) = folder.glob("*.safetensors")
    save_file(load_file(file) | {name: torch.ones(2)}, file, {"format": "pt"})


def test_a_pipeline_and_its_encoders_are_refused_with_a_tensor_to_spare(home, tmp_path):
    assert main(["export", str(home / "run"), "--out", str(tmp_path / "export")]) == 0
    add_tensor(tmp_path / "export/transformer", "blocks.1.mlp.router.bias")
    with pytest.raises(UserError, match=r"such as blocks\.1\.mlp\.router\.bias"):
        moediff.MoEDiffPipeline.from_pretrained(tmp_path / "export")

    pipeline = save_tiny_pixart(tmp_path / "pixart")
    add_tensor(pipeline / "vae", "encoder.extra.weight")
    with pytest.raises(UserError, match=r"no place for, such as encoder\.extra\.weight"):
        load_vae(VaeConfig(path=str(pipeline), subfolder="vae"))
    add_tensor(pipeline / "text_encoder", "decoder.final_layer_norm.weight")
    encoder = TextEncoderConfig(path=str(pipeline))
    TextEncoder(T5, encoder, torch.device("cpu"))
    add_tensor(pipeline / "text_encoder", "encoder.block.1.layer.0.layer_norm.weight")
    with pytest.raises(UserError, match=r"no place for, such as encoder\.block\.1"):
        TextEncoder(T5, encoder, torch.device("cpu"))


def test_latents_are_normalised_as_in_diffusers_and_decoded_back(home):
    vae, _ = load_vae(VaeConfig(path=str(home / "vae")))
    mean, std = (torch.tensor(values).view(1, 4, 1, 1) for values in LATENT_STATISTICS.values())
    raw = torch.randn(2, 4, 8, 8)
    latents = vae.latents(raw, torch.zeros_like(raw), raw)
    torch.testing.assert_close(latents, (raw - mean) * 0.5 / std)
    module = diffusers.AutoencoderKL.from_pretrained(home / "vae", low_cpu_mem_usage=False)
    torch.testing.assert_close(vae.decode(latents), module.decode(raw).sample, atol=1e-4, rtol=1e-4)


def test_drawn_latents_in_npz_files_reach_the_model_as_they_are(home, tmp_path):
    (vae, _), drawn = load_vae(VaeConfig(path=str(home / "vae"))), torch.randn(4, 8, 8)
    (tmp_path / "ant").mkdir()
    np.savez(tmp_path / "ant/0.npz", moments=drawn.numpy())
    mean, _, std = map(torch.from_numpy, read_all(opened("npz", tmp_path, (4, 8, 8), vae)))
    torch.testing.assert_close(vae.latents(mean, std, mean)[0], drawn)


@pytest.mark.parametrize("wrong", [{"latents_std": [1, 1, 0, 1]}, {"latents_mean": [0, 0]}])
def test_statistics_that_cannot_be_right_are_refused(tmp_path, wrong):
    with pytest.raises(UserError, match=r"should be 4 .* numbers, one for each channel"):
        load_vae(VaeConfig(path=str(save_small_vae(tmp_path, **wrong))))


@pytest.mark.parametrize("kind", ["pipeline", "model"])
def test_checkpoints_and_exports_record_the_statistics(home, tmp_path, kind):
    def samples(source, name):
        assert main(["sample", str(source), "--num", "2", "--out", str(tmp_path / name)]) == 0
        return np.load(tmp_path / name / "samples.npz")["arr_0"]

    assert main(["export", str(home / "run"), "--format", kind, "--out", str(tmp_path / "export")]) == 0
    for source in home / "run", home / "lora", tmp_path / "export":
        vae, _ = load_vae(open_model(source).usage.vae)
        assert [list(vae.latents_mean), list(vae.latents_std)] == list(LATENT_STATISTICS.values())
    expected = samples(home / "run", "of-run")
    np.testing.assert_array_equal(samples(tmp_path / "export", "of-export"), expected)
    if kind == "pipeline":
        images = moediff.MoEDiffPipeline.from_pretrained(tmp_path / "export")([0, 1], seed=0).images
        np.testing.assert_array_equal(np.stack(images), expected)


def test_a_cache_records_the_statistics_and_refuses_others(home, tmp_path):
    cache = tmp_path / "cache"
    arguments = ["cache", "--config", str(TINY), *MODEL, *data_of(home), "output_dir=unused"]
    assert main([*arguments, "--out", str(cache)]) == 0
    assert LATENT_STATISTICS.items() <= json.loads((cache / "plan.json").read_text())["vae"].items()
    on_cache = [*MODEL, *data_of(home), "data.kind=cache", f"data.path={cache}"]
    assert DenoisingRecipe.from_config(tiny_config("unused", "dense", *on_cache)).data.vae.has_statistics
    with pytest.raises(UserError, match=r"another latents_std. Set 'vae.latents_std=\[2.0, "):
        DenoisingRecipe.from_config(tiny_config("unused", "dense", *on_cache, "vae.latents_std=[]"))


def test_as_many_classes_under_other_names_get_a_new_label_table(home, tmp_path, warnings):
    def label_table(*data):
        overrides = *MODEL, *data_of(home), *data, f"init_from={home / 'run'}", "seed=1"
        return DenoisingRecipe.from_config(tiny_config("unused", "dense", *overrides)).initial_weights()(
            name, 0, 80
        )

    name, renamed = "label_embedding.weight", shutil.copytree(home / "images", tmp_path / "images")
    (renamed / "bee").rename(renamed / "cow")
    trained = open_model(home / "run").read(name, 0, 80)
    assert torch.equal(label_table(), trained)
    assert not torch.allclose(label_table(f"data.path={renamed}"), trained, atol=1e-3)
    assert "class 1 was 'bee' and is now 'cow'; the label table is new" in warnings.text

    lora_recipe("unused", home / "run", "data.kind=folder", f"data.path={renamed}")
    assert "class 1 was 'bee' and is now 'cow'. Its label table is kept." in warnings.text
