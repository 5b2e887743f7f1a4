"""DINOv2's class token (Oquab et al.), prepared as Stein et al. do for their Fréchet distance."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moediff.checkpoint.pretrained import check_spare_tensors, limiting_tensors, spare_tensors
from moediff.console import quiet_transformers
from moediff.errors import UserError, summary
from moediff.files import located
from moediff.tools.evaluation.backbone import IMAGENET_MEAN, IMAGENET_STD, normalised, transformers_identity
from moediff.tools.evaluation.network import Features

DEFAULT_MODEL = "facebook/dinov2-large"  # ViT-L/14, the network behind published FD-DINOv2 figures.
SIDE = 224


class Dinov2:
    distance_name = "FD-DINOv2"
    spatial_width: int | None = None

    def __init__(self, name: str | None, device: torch.device, side: int | None = None) -> None:
        name, self.side = DEFAULT_MODEL if name is None else name, side or SIDE
        module = _load(name)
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


def _load(name: str) -> Any:
    cure = "Set --model to the folder or the Hugging Face name of a transformers Dinov2Model."
    source = located(name)
    try:
        with quiet_transformers() as transformers, limiting_tensors():
            kind = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).model_type
            if kind == "dinov2":
                module, report = transformers.Dinov2Model.from_pretrained(
                    source, dtype=torch.float32, output_loading_info=True
                )
                check_spare_tensors(spare_tensors(module, report), name)
    except Exception as error:  # transformers and the hub report a missing model in many ways.
        raise UserError(f"Cannot load {name}. {summary(error)}.\n{cure}") from error
    if kind != "dinov2":
        raise UserError(f"{name} is a model of type {kind}.\n{cure}")
    if report["missing_keys"]:
        raise UserError(f"{name} is no whole DINOv2: it lacks {min(report['missing_keys'])}.\n{cure}")
    return module.eval().requires_grad_(False)
