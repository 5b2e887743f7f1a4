"""Tiny distillations, and the step that PixArt's trainer recorded."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from moediff.config.section import validate
from moediff.families.base.stored import Usage
from moediff.inference.pipeline import pipeline_of
from moediff.recipes.lcm.recipe import LcmRecipe
from moediff.recipes.lcm_lora.recipe import LcmLoraRecipe
from moediff.recipes.registry import load_recipe_config
from tests.support.lora import RandomAdapters, random_dit
from tests.support.text import save_captioned_folder, save_tiny_pixart

TINY_LCM = Path(__file__).with_name("tiny_lcm.yaml")
VECTORS = Path(__file__).parents[1] / "parity/pixart-lcm"


class RandomLcmLoraRecipe(RandomAdapters, LcmLoraRecipe):
    pass


def lcm_recipe(run, base, *overrides, kind=None):
    config = load_recipe_config(str(TINY_LCM), [f"output_dir={run}", f"base.path={base}", *overrides], print)
    return (kind or {"lcm": LcmRecipe, "lcm_lora": RandomLcmLoraRecipe}[config.recipe]).from_config(config)


def save_teacher(folder, family, *overrides, seed=0, **usage):
    """One of our DiTs with random weights. `usage` are its `objective` and `sample` sections."""
    stored = replace(random_dit(family, *overrides, seed=seed), usage=validate(Usage, usage))
    pipeline_of(stored).save_pretrained(folder)
    return folder


def captioned(folder):
    return "data.kind=captioned_folder", f"data.path={folder}"


def vectors(name):
    return load_file(VECTORS / f"{name}.safetensors")


def metadata(name, key):
    with safe_open(VECTORS / f"{name}.safetensors", "pt") as file:
        return json.loads(file.metadata()[key])


def reader(name):
    state = vectors(name)
    return lambda key, start, stop: state[key].flatten()[start:stop]


def assert_matches(got, want, tolerance=1e-5):
    assert got.shape == want.shape
    assert (got - want).abs().max() <= tolerance * want.abs().max()


class RecordedStep(LcmRecipe):
    """Its batches hold the captions' features."""

    def condition(self, batch):
        return {"caption": batch["caption"], "mask": batch["mask"]}


def save_recorded_teacher(folder):
    step = vectors("step")
    save_tiny_pixart(folder / "pipeline", **metadata("teacher", "config"))
    save_file(vectors("teacher"), folder / "pipeline/transformer/diffusion_pytorch_model.safetensors")
    null = {"null_caption": step["null_caption"], "null_mask": torch.tensor([1, 0, 0, 0, 0, 0])}
    save_file(null, folder / "null.safetensors")
    save_captioned_folder(folder / "images")
    (folder / "bare.yaml").write_text("recipe: lcm\n")
    return folder


def recorded_recipe(run, folder, *overrides):
    """With the defaults of the `lcm` and `ema` sections, which must be the published ones."""
    constants = metadata("step", "recipe")
    settings = [
        *captioned(folder / "images"),
        *(f"text_encoder.null_caption={folder / 'null.safetensors'}", "text_encoder.max_length=6"),
        *("vae.scaling=1", "train.steps=1", "train.global_batch_size=4", "optimizer.name=sgd"),
        *(f"optimizer.lr={constants['sgd_lr']}", f"optimizer.max_grad_norm={constants['gradient_clip']}"),
        *(f"output_dir={run}", f"base.path={folder / 'pipeline'}", *overrides),
    ]
    return RecordedStep.from_config(load_recipe_config(str(folder / "bare.yaml"), settings, print))


def recorded_batch():
    step = vectors("step")
    zeros = torch.zeros_like(step["latents"])
    names = {
        "data": "latents",
        "noise": "noise",
        "interval": "index",
        "caption": "caption",
        "mask": "caption_mask",
    }
    return {ours: step[theirs] for ours, theirs in names.items()} | {
        "std": zeros,
        "latent_noise": zeros,
    }
