"""A structure adapter makes the digits demo follow the edge maps of digits that it never trained on."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from demos.digits import RUNS, trained
from moediff.config.loading import load_config
from moediff.data.grids import sheet
from moediff.data.stream import collate
from moediff.inference.conditional.generation import as_bytes, conditioned_images
from moediff.inference.conditional.loading import open_adapted
from moediff.recipes.conditional_lora.config import ConditionalLoraConfig
from moediff.recipes.conditional_lora.recipe import ConditionalLoraRecipe

TARGET = 0.5  # The largest edge error allowed, as a fraction of the base model's.
SEED = 0
SHOWN = 16
IMAGE = RUNS / "follow_edges.png"


def held_out_digits(run: Path) -> tuple[Tensor, Tensor]:
    recipe = ConditionalLoraRecipe.from_config(load_config(ConditionalLoraConfig, str(run / "config.yaml")))
    batch = collate([recipe.held_out_example(number) for number in range(recipe.config.validation.samples)])
    return batch["data"], batch["label"]


def edge_errors(run: Path) -> tuple[float, float]:
    """The edge errors with and without the adapter. This also writes the comparison image."""
    digits, labels = held_out_digits(run)
    _, _, conditioned, maker = open_adapted(run, torch.device("cpu"))
    edges = conditioned.encode("edges", digits)

    def edge_error(images: np.ndarray) -> float:
        """The share of pixels in which the samples' edge maps differ from those that were asked for."""
        scaled = torch.from_numpy(images).movedim(-1, 1) / 127.5 - 1
        return float((conditioned.encode("edges", scaled) != edges).float().mean())

    # Both are conditioned on the true class, and start from the same noise.
    with_adapter, without = (
        conditioned_images(
            maker, conditioned, {"label": labels}, features, maker.noises(SEED, range(len(labels)))
        )
        for features in ({"edges": edges}, {})
    )
    rows = as_bytes(digits), as_bytes(edges, conditioned.setup.encoders["edges"]), with_adapter, without
    sheet(list(zip(*rows, strict=True))[:SHOWN]).save(IMAGE)
    return edge_error(with_adapter), edge_error(without)


def main() -> int:
    error, baseline = edge_errors(trained("edges_digits", f"base.path={trained('digits')}"))
    print(f"Edge error on held-out digits: {error:.2%} with the adapter, {baseline:.2%} without")
    print(f"Ratio: {error / baseline:.2f} (target: at most {TARGET})")
    print(f"Image: {IMAGE} (rows: real digit, its edges, with the adapter, without)")
    return int(error > TARGET * baseline)


if __name__ == "__main__":
    sys.exit(main())
