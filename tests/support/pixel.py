"""Tiny pixel runs, and data for them."""

import gzip
import struct
from pathlib import Path

import numpy as np

from moediff.checkpoint.writer import Piece
from moediff.recipes.denoise.pixel import PixelRecipe
from moediff.recipes.registry import load_recipe_config
from moediff.tools.importing.run_folder import write_run
from tests.support.plain import filled

TINY_PIXEL = Path(__file__).with_name("pixel.yaml")
# What diffusers' own classes can compute.
PLAIN_UNET = [
    "model.stem_width=6",
    "model.output_norm_groups=2",
    "objective.kind=ddpm",
    "objective.time_input=index",
]


def pixel_config(run, *overrides, name=TINY_PIXEL):
    return load_recipe_config(str(name), [f"output_dir={run}", *overrides], print)


def pixel_recipe(run, *overrides):
    return PixelRecipe.from_config(pixel_config(run, *overrides))


def new_model(recipe):
    return filled(recipe.build_model(), recipe.initial_weights())


def save_untrained(run, *overrides):
    """A run folder at step 1 that holds the initial weights."""
    recipe = pixel_recipe(run, *overrides)
    pieces = [
        Piece(f"weights/{name}", values.shape, 0, values)
        for name, values in new_model(recipe).state_dict().items()
    ]
    write_run(run, recipe.config, recipe.network, 1, pieces)
    return run


def save_idx(folder, prefix, images, labels):
    folder.mkdir(exist_ok=True)
    for name, values in (("images-idx3", images), ("labels-idx1", labels)):
        header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
        (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(
            gzip.compress(header + values.astype(np.uint8).tobytes())
        )
    return folder


def save_shades(folder, train=50, test=21, test_shift=0):
    """Dark images and bright ones. A `test_shift` of 1 swaps their labels in the test split."""
    for prefix, count, shift in (("train", train, 0), ("t10k", test, test_shift)):
        labels = np.arange(count) % 2
        images = 150 * labels[:, None, None] + np.random.default_rng(count).integers(100, size=(count, 8, 8))
        save_idx(folder, prefix, images, (labels + shift) % 2)
    return folder
