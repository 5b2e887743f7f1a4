"""DINOv2's class token (Oquab et al.), prepared as Stein et al. do for their Fréchet distance."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from moediff.data.encoders.dinov2 import IMAGENET_MEAN, IMAGENET_STD, load_dinov2
from moediff.errors import UserError
from moediff.tools.evaluation.backbone import normalised, transformers_identity
from moediff.tools.evaluation.network import Features

DEFAULT_MODEL = "facebook/dinov2-large"  # ViT-L/14, the network behind published FD-DINOv2 figures.
SIDE = 224


class Dinov2:
    distance_name = "FD-DINOv2"
    spatial_width: int | None = None

    def __init__(self, name: str | None, device: torch.device, side: int | None = None) -> None:
        name, self.side = DEFAULT_MODEL if name is None else name, side or SIDE
        module = load_dinov2(name, "--model")
        if self.side % (patch := module.config.patch_size):
            raise UserError(f"{name} needs an input size that is a multiple of {patch}, not {self.side}.")
        self.identity = transformers_identity("dinov2", f"DINOv2 {name}", module, self.side)

        positions = _shrink_positions(module.embeddings.position_embeddings, self.side // patch)
        module.embeddings.position_embeddings = nn.Parameter(positions, requires_grad=False)
        self.device, self.module = device, module.to(device)
        self.pooled_width: int = module.config.hidden_size

    def __call__(self, images: np.ndarray) -> Features:
        pixels = normalised(images, self.side, IMAGENET_MEAN, IMAGENET_STD, self.device)
        return Features(self.module(pixels).pooler_output)


def _shrink_positions(table: Tensor, side: int) -> Tensor:
    """The position table for `side`×`side` patches, as the original code makes it.

    The original code scales by side + 0.1, where transformers would scale by side and give other features.
    """
    trained_side = math.isqrt(table.shape[1] - 1)
    if trained_side == side:
        return table
    grid = table[:, 1:].unflatten(1, (trained_side, trained_side)).permute(0, 3, 1, 2)
    grid = nn.functional.interpolate(grid, scale_factor=(side + 0.1) / trained_side, mode="bicubic")
    return torch.cat([table[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)
