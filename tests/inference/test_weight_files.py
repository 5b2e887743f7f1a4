"""Every way in which diffusers stores a model's weights, and folders that hold a network alone."""

import os

import diffusers
import numpy as np
import pytest
import torch

from moediff import load_model
from moediff.cli.main import main
from moediff.errors import UserError
from moediff.inference.loading import open_model
from tests.support.diffusers_dit import assert_same_outputs, change_json, save_dit_pipeline, their_dit
from tests.support.text import save_tiny_pixart, save_tiny_sd

SHARDED, PICKLED = {"max_shard_size": "40KB"}, {"safe_serialization": False}


@pytest.mark.parametrize(
    "options",
    [
        SHARDED,
        PICKLED,
        SHARDED | PICKLED,
        {"variant": "fp16"},
        SHARDED | {"variant": "bf16"},
        PICKLED | {"variant": "non_ema"},
        SHARDED | {"variant": "ema"},
    ],
)
def test_each_kind_of_file_opens(tmp_path, options):
    theirs = their_dit()
    theirs.save_pretrained(tmp_path, **options)
    assert any(tmp_path.glob("*index*")) == ("max_shard_size" in options)
    assert_same_outputs(load_model(tmp_path), theirs)


def test_plain_weights_win_and_other_variants_are_not_guessed(tmp_path):
    for seed, variant in enumerate(["ema", "non_ema"]):
        their_dit(seed).save_pretrained(tmp_path, variant=variant)
    with pytest.raises(UserError, match=r"only variants.*: ema, non_ema"):
        load_model(tmp_path)
    for seed, variant in (2, "fp16"), (3, None):
        their_dit(seed).save_pretrained(tmp_path, variant=variant)
        assert_same_outputs(load_model(tmp_path), their_dit(seed))


def test_old_sharded_variants_open_and_a_missing_shard_is_named(tmp_path):
    their_dit().save_pretrained(tmp_path, variant="fp16", **SHARDED)
    (index,) = tmp_path.glob("*index*")
    text = index.read_text()
    for shard in list(tmp_path.glob("*.safetensors")):
        old_name = shard.name.replace(".fp16", "").replace(".safetensors", ".fp16.safetensors")
        text = text.replace(shard.name, shard.rename(tmp_path / old_name).name)
    index.unlink()
    (tmp_path / "diffusion_pytorch_model.safetensors.fp16.index.json").write_text(text)
    assert_same_outputs(load_model(tmp_path), their_dit())
    (tmp_path / old_name).unlink()
    with pytest.raises(UserError, match=f"lacks the shard {old_name}"):
        load_model(tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_bin_file_runs_no_code(tmp_path):
    their_dit().save_pretrained(tmp_path, **PICKLED)
    torch.save({"weight": MakesFolder(tmp_path / "made")}, tmp_path / "diffusion_pytorch_model.bin")
    with pytest.raises(UserError, match="could run code"):
        load_model(tmp_path)
    assert not (tmp_path / "made").exists()


def sampled(source, out, *arguments):
    command = ["sample", source, "--out", out, "--prompt", "a fox", "--steps", 2, *arguments]
    assert main(list(map(str, command))) == 0
    return np.load(out / "samples.npz")["arr_0"]


@pytest.mark.parametrize(("save", "options"), [(save_tiny_pixart, SHARDED), (save_tiny_sd, PICKLED)])
def test_a_pipeline_with_only_fp16_files_samples_with_its_own_encoders(tmp_path, save, options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(save(tmp_path / "whole")).to(torch.float16)
    pipeline.save_pretrained(tmp_path / "half", variant="fp16", **options)
    pipeline.to(torch.float32).save_pretrained(tmp_path / "rounded")
    want = sampled(tmp_path / "rounded", tmp_path / "want")
    assert np.array_equal(sampled(tmp_path / "half", tmp_path / "got"), want)


def test_a_lone_unet_has_the_published_schedule_or_that_of_its_pipeline(tmp_path, capsys):
    pipeline = save_tiny_sd(tmp_path / "sd")
    lone = tmp_path / "lone"
    diffusers.UNet2DConditionModel.from_pretrained(pipeline / "unet").save_pretrained(lone / "unet")
    parts = "--vae", pipeline / "vae", "--text-encoder", pipeline
    assert np.array_equal(sampled(lone, tmp_path / "got", *parts), sampled(pipeline, tmp_path / "want"))
    assert "It is taken to have the published objective and schedule" in capsys.readouterr().out

    change_json(pipeline / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    assert open_model(pipeline / "unet").usage.objective.prediction == "velocity"


def test_load_model_needs_neither_the_scheduler_nor_a_class_in_the_config(tmp_path):
    scheduler = diffusers.DDIMScheduler(prediction_type="sample")
    folder = save_dit_pipeline(tmp_path / "dit", their_dit(), scheduler)
    config = folder / "transformer/config.json"
    config.write_text(config.read_text().replace("_class_name", "_comment"))
    assert_same_outputs(load_model(folder), their_dit())
    with pytest.raises(UserError, match=r"scheduler of .* is not supported"):
        open_model(folder)
