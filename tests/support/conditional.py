"""Tiny encoders, bases and configs for conditional adapters. All are real classes, and untrained."""

import json

import torch
import transformers

from moediff.adapters.conditional.model import owner_of
from moediff.checkpoint.writer import Piece
from moediff.recipes.conditional_lora.recipe import ConditionalLoraRecipe
from moediff.recipes.registry import load_recipe_config
from moediff.seeding import random_stream
from moediff.tools.importing.run_folder import write_run
from tests.support.runs import RandomWeightsRecipe, tiny_config

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
EDGES = {"encoder": {"kind": "canny"}, "mapper": "pyramid_xl", "rank": 2, "c_dim": 3, "cfg": False}
SETTINGS = {
    "recipe": "conditional_lora",
    "train": {"steps": 3, "global_batch_size": 4, "precision": "fp32"},
    "optimizer": {"name": "sgd", "lr": 0.5, "max_grad_norm": 0},
    "ema": {"decay": 0.5, "warmup": False},
    "log": {"every": 1, "preview_every": 0},
    "sample": {"steps": 2, "guidance": 2},
}


def save_tiny_clip(folder, seed=0):
    """With both towers, as CLIPs are published. It pools to 8 values, and projects those to 6."""
    torch.manual_seed(seed)
    text = VISION | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    vision = VISION | {"image_size": 8, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=6)
    model = transformers.CLIPModel(config)
    for name, parameter in model.named_parameters():
        if name.endswith("k_proj.bias"):  # It has no gradient, and beside zero, rounding would be all of it.
            torch.nn.init.normal_(parameter)
    model.save_pretrained(folder)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8).save_pretrained(folder)
    return folder


def style(clip, **encoder):
    encoder = {"kind": "vision", "path": str(clip), "output": "projected", **encoder}
    return {"encoder": encoder, "mapper": "vector", "rank": 2, "c_dim": 5}


def save_tiny_dit(folder, family="token_choice"):
    recipe = RandomWeightsRecipe.from_config(tiny_config(folder, family, "model.depth=2"))
    pieces = [Piece(f"weights/{name}", each.shape, 0, each) for name, each in recipe.initial_state().items()]
    write_run(folder, recipe.config, recipe.network, 0, pieces)
    return folder


def write_config(file, base, adapters, data=None, **sections):
    data = {"kind": "captioned_folder", "path": str(data)} if data else {"kind": "digits"}
    own = {"output_dir": str(file.with_suffix("")), "base": {"path": str(base)}, "adapters": adapters}
    file.write_text(json.dumps(SETTINGS | own | {"data": data} | sections))  # JSON is YAML.
    return file


class ActiveRecipe(ConditionalLoraRecipe):
    """New adapters start with a random B, so that every tensor has a gradient from the first step on."""

    def _starting_tensors(self, name):
        tensors = super()._starting_tensors(name)
        for key, values in tensors.items():
            if key.endswith(".B.weight") and not values.any():
                tensors[key] = torch.from_numpy(random_stream(0, key).normal(0, 0.3, values.shape)).float()
        return tensors


def recipe_of(file, *overrides, recipe_class=ActiveRecipe):
    return recipe_class.from_config(load_recipe_config(str(file), overrides, print))


def save_untrained(recipe, run):
    """A run with the tensors that `recipe` would start from."""
    read, state = recipe.initial_weights(), recipe.build_model().state_dict()
    pieces = [
        Piece(f"weights/{name}", each.shape, 0, read(name, 0, each.numel()))
        for name, each in state.items()
        if owner_of(name)
    ]
    write_run(run, recipe.config, recipe.network, 0, pieces)
    return run
