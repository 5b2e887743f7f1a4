"""The pooled features of an image backbone of transformers, and what DINOv2's features share with them."""

import hashlib
import inspect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from moediff.checkpoint.pretrained import check_spare_tensors, limiting_tensors, spare_tensors
from moediff.console import quiet_transformers
from moediff.data.encoders.dinov2 import IMAGENET_MEAN, IMAGENET_STD
from moediff.errors import UserError, summary
from moediff.files import located
from moediff.tools.evaluation.network import Features, Identity

DEFAULT_MODEL = "microsoft/resnet-50"
DEFAULT_SIDE = 224
CURE = "Give the folder or the Hugging Face name of an image model of transformers, such as " + DEFAULT_MODEL


class Backbone:
    distance_name = "FD"
    spatial_width: int | None = None

    def __init__(self, name: str | None, device: torch.device, side: int | None = None) -> None:
        name = DEFAULT_MODEL if name is None else name
        module, self.has_pooler, processor = _load(name)
        own_side = getattr(module.config, "image_size", None)
        self.side = side or (own_side if isinstance(own_side, int) else DEFAULT_SIDE)
        self.mean, self.std = processor["image_mean"], processor["image_std"]
        self.identity = transformers_identity("backbone", name, module, self.side)
        self.device, self.module = device, module.to(device)
        has_positions = "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if has_positions and self.side != own_side else {}
        try:
            with torch.no_grad():
                self.pooled_width = self(np.zeros((1, self.side, self.side, 3), np.uint8)).pooled.shape[1]
        except Exception as error:  # Each architecture has its own demands.
            raise UserError(
                f"{name} cannot take RGB images of {self.side}×{self.side}. {summary(error)}.\n"
                "Change the input size or the model."
            ) from error

    def __call__(self, images: np.ndarray) -> Features:
        pixels = normalised(images, self.side, self.mean, self.std, self.device)
        output = self.module(pixel_values=pixels, **self.options)
        if self.has_pooler and getattr(output, "pooler_output", None) is not None:
            return Features(output.pooler_output.flatten(1))
        hidden = output.last_hidden_state  # A feature map [B, C, H, W], or tokens [B, T, C].
        return Features(hidden.mean((2, 3)) if hidden.dim() == 4 else hidden.mean(1))


def normalised(
    images: np.ndarray, side: int, mean: Sequence[float], std: Sequence[float], device: torch.device
) -> Tensor:
    """The whole images at `side` pixels. A model's own processor would crop their borders."""

    def resize(image: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))

    with ThreadPoolExecutor() as threads:
        pixels = torch.from_numpy(np.stack(list(threads.map(resize, images)))).to(device) / 255
    return ((pixels - pixels.new_tensor(mean)) / pixels.new_tensor(std)).permute(0, 3, 1, 2)


def transformers_identity(features: str, name: str, module: nn.Module, side: int) -> Identity:
    digest = hashlib.sha256()
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(tensor.contiguous().numpy().data)
    return Identity(features, name, f"transformers {version('transformers')}", digest.hexdigest(), side)


def _load(name: str) -> tuple[Any, bool, dict[str, Any]]:
    """The model, whether its pooler has weights, and how its input is normalised."""
    source = located(name)
    try:
        with quiet_transformers() as transformers, limiting_tensors():
            module, report = transformers.AutoModel.from_pretrained(
                source, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
            check_spare_tensors(spare_tensors(module, report), name)
            module = getattr(module, "vision_model", module)  # CLIP and SigLIP also have a text model.
            takes_images = "pixel_values" in inspect.signature(module.forward).parameters
            if takes_images:
                processor = transformers.ImageProcessingMixin.get_image_processor_dict(source)[0]
    except Exception as error:  # transformers and the hub report a missing model in many ways.
        raise UserError(f"Cannot load {name}. {summary(error)}.\n{CURE}.") from error
    if not takes_images:
        raise UserError(f"{name} is a model of type {module.config.model_type}, not of images.\n{CURE}.")
    # A ViT that was saved as a classifier has no pooler, and transformers gives it a random one.
    if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
        raise UserError(f"{name} is not whole: it lacks {min(missing)}.\n{CURE}.")
    for weight in module.pooler.parameters() if report["missing_keys"] else ():
        nn.init.zeros_(weight)  # Otherwise the checksum would be random too.
    usual = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
    plain = {} if processor.get("do_normalize", True) else {"image_mean": [0.0], "image_std": [1.0]}
    return module.eval().requires_grad_(False), not report["missing_keys"], usual | processor | plain
