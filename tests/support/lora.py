"""Tiny bases with random weights, and adapters that differ from them at the first step."""

from pathlib import Path

import numpy as np
import torch

from moediff.families.base.stored import StoredModel, Usage
from moediff.inference.pipeline import pipeline_of
from moediff.recipes.denoise.recipe import DenoisingRecipe
from moediff.recipes.lora.recipe import LoraRecipe
from moediff.recipes.registry import load_recipe_config
from moediff.seeding import random_stream
from tests.support.runs import tiny_config

TINY_LORA = Path(__file__).with_name("tiny_lora.yaml")


def noise(name, start, stop, seed=0):
    return 0.15 * torch.from_numpy(random_stream(seed, name).standard_normal(stop, dtype=np.float32)[start:])


def random_dit(family, *overrides, seed=0):
    network = DenoisingRecipe.from_config(tiny_config("unused", family, "model.depth=2", *overrides)).network

    def read(name, start, stop):
        return noise(name, start, stop, seed) * (not name.endswith("threshold"))

    return StoredModel("random", network, read, Usage())


def save_dit(folder, family, *overrides, seed=0):
    pipeline_of(random_dit(family, *overrides, seed=seed)).save_pretrained(folder)
    return folder


def with_random_adapters(read):
    """B is not zero, and DoRA's magnitudes are not the base's."""

    def randomised(name, start, stop):
        is_neutral = ".lora_B" in name or ".lora_magnitude_vector" in name
        return read(name, start, stop) + is_neutral * noise(name, start, stop) / 3

    return randomised


class RandomAdapters:
    """Put first among a recipe's bases, so that A too has a gradient from the first step on."""

    def initial_weights(self):
        return with_random_adapters(super().initial_weights())


class RandomLoraRecipe(RandomAdapters, LoraRecipe):
    pass


def lora_recipe(run, base, *overrides, kind=RandomLoraRecipe):
    settings = [f"output_dir={run}", f"base.path={base}", *overrides]
    return kind.from_config(load_recipe_config(str(TINY_LORA), settings, print))


def captioned(images):
    """The overrides for a base that reads text."""
    return ["data.kind=captioned_folder", f"data.path={images}", "text_encoder.max_length=12"]
