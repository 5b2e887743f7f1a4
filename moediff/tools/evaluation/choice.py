"""Choosing a feature network by name."""

import torch

from moediff.config.schema import FeaturesName
from moediff.errors import UserError
from moediff.tools.evaluation.backbone import Backbone
from moediff.tools.evaluation.dinov2 import Dinov2
from moediff.tools.evaluation.inception import Inception
from moediff.tools.evaluation.network import Network
from moediff.tools.evaluation.pixels import Pixels


def open_network(
    features: FeaturesName, model: str | None, side: int | None, device: torch.device
) -> Network:
    if features == "inception":
        if side is not None:
            raise UserError("Inception always resizes to 299 pixels. Leave out the input size.")
        return Inception(model, device)
    if features == "pixels":
        if model is not None:
            raise UserError(f"Pixel features use no model. Leave out {model}, or choose other features.")
        return Pixels(device, side)
    return (Dinov2 if features == "dinov2" else Backbone)(model, device, side)
