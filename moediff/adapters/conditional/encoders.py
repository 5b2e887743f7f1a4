"""From images [B, 1 or 3, H, W] in [-1, 1] to vectors [B, width], or to maps [B, 3, zoom·H, zoom·W]."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moediff.adapters.conditional.config import CannyConfig, Transform, VisionConfig
from moediff.adapters.conditional.transforms import (
    pooled_to,
    resized,
    square_resized,
    transformed,
    truncated_to_bytes,
)
from moediff.kernels.weights import matmul_dtype


class Encoder(nn.Module):
    """The base class of the encoders. Used directly, it is the identity encoder."""

    lowest = -1.0  # The lowest value in this encoder's maps. The highest is 1.
    width = 0  # The width of its vectors, or 0 if it makes maps.

    def __init__(self, transforms: Sequence[Transform], zoom: float = 1, network: Any = None) -> None:
        super().__init__()
        self.transforms, self.zoom, self.network = transforms, zoom, network
        self._no_split_modules = getattr(network, "_no_split_modules", None)
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        images = images.float().clamp(-1, 1).expand(-1, 3, -1, -1)
        with torch.autocast(images.device.type, enabled=False):
            for transform in self.transforms:
                images = transformed(images, transform)
        return self.encode(images).float()

    def encode(self, images: Tensor) -> Tensor:
        return resized(images, self.map_size(images.shape))

    def map_size(self, image_shape: Sequence[int]) -> tuple[int, int]:
        return round(image_shape[-2] * self.zoom), round(image_shape[-1] * self.zoom)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode even when tuned: dropout would use random numbers, and batch norm would mix
        samples.
        """
        return super().train(False)

    def _through_network(self, pixels: Tensor) -> Any:
        return self.network(pixels.to(matmul_dtype(next(self.network.parameters()))))


class CannyEncoder(Encoder):
    lowest = 0.0

    def __init__(self, config: CannyConfig, zoom: float) -> None:
        super().__init__(config.transforms, zoom)
        self.thresholds = config.thresholds

    def encode(self, images: Tensor) -> Tensor:
        import cv2  # Slow to import.

        pixels = truncated_to_bytes(super().encode(images)).numpy()
        edges = np.stack([cv2.Canny(image, *self.thresholds) for image in pixels])
        return (torch.from_numpy(edges).to(images.device) / 255)[:, None].expand(-1, 3, -1, -1)


class DepthEncoder(Encoder):
    """Wraps a `DPTForDepthEstimation`. As in LoRAdapter, its input is in [0, 1] and is not normalised."""

    lowest = 0.0

    def encode(self, images: Tensor) -> Tensor:
        pixels = pooled_to((images + 1) / 2, self.network.config.image_size)
        depth = self._through_network(pixels).predicted_depth[:, None].float()
        depth = F.interpolate(depth, self.map_size(images.shape), mode="bicubic")
        low, high = depth.amin((2, 3), keepdim=True), depth.amax((2, 3), keepdim=True)
        return ((depth - low) / (high - low + 1e-6)).expand(-1, 3, -1, -1)


class HedEncoder(Encoder):
    lowest = 0.0

    def encode(self, images: Tensor) -> Tensor:
        sides = [
            F.interpolate(side.float(), self.map_size(images.shape), mode="bicubic")
            for side in self._through_network((images + 1) * 127.5)
        ]
        return torch.stack(sides).mean(0).sigmoid().expand(-1, 3, -1, -1)


class Hed(nn.Module):
    """Holistically-nested edge detection (Xie and Tu), with the tensor names of ControlNetHED.pth."""

    STAGES = ((3, 64, 2), (64, 128, 2), (128, 256, 3), (256, 512, 3), (512, 512, 3))

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.Parameter(torch.zeros(1, 3, 1, 1))
        for number, stage in enumerate(self.STAGES, 1):
            self.add_module(f"block{number}", _HedStage(*stage))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Each stage's logits, for pixels from 0 to 255."""
        features, sides = pixels - self.norm, list[Tensor]()
        for stage in self.children():
            features, side = stage(F.max_pool2d(features, 2) if sides else features)
            sides.append(side)
        return sides


class _HedStage(nn.Module):
    def __init__(self, inputs: int, width: int, count: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(width if n else inputs, width, 3, padding=1) for n in range(count)
        )
        self.projection = nn.Conv2d(width, 1, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        for convolution in self.convs:
            features = F.relu(convolution(features))
        return features, self.projection(features)


class VisionEncoder(Encoder):
    """Wraps a vision model from transformers. Its image processor gives the input size, mean and std."""

    def __init__(self, config: VisionConfig, network: Any, processor: Any) -> None:
        super().__init__(config.transforms, network=network)
        self.config, self.processor = config, processor
        probe = processor(np.zeros((32, 32, 3), dtype=np.uint8), return_tensors="pt").pixel_values
        self.side = probe.shape[-1]
        self.width = self(probe).shape[1]

    def encode(self, images: Tensor) -> Tensor:
        output = self._through_network(self._prepared(images))
        if self.config.output == "class_token":
            return output.last_hidden_state[:, 0].flatten(1)
        return (output.image_embeds if self.config.output == "projected" else output.pooler_output).flatten(1)

    def _prepared(self, images: Tensor) -> Tensor:
        processor = self.processor
        if self.config.own_processor:
            arrays = list(truncated_to_bytes(images).numpy())
            prepared = processor(arrays, return_tensors="pt", input_data_format="channels_last")
            return prepared.pixel_values.to(images.device)
        mean, std = images.new_tensor([processor.image_mean, processor.image_std])[..., None, None]
        return (square_resized((images + 1) / 2, self.side) - mean) / std
