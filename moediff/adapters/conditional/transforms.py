"""What happens to images [B, 3, H, W] in [-1, 1] before an encoder sees them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.adapters.conditional.config import Blur, Downscale, Transform

LUMA = (0.299, 0.587, 0.114)


def transformed(images: Tensor, transform: Transform) -> Tensor:
    """Remove something that the adapter should not learn to copy. The image size stays the same."""
    height, width = images.shape[2:]
    if isinstance(transform, Blur):
        return _blurred(_blurred(images, transform.sigma).mT, transform.sigma).mT
    if isinstance(transform, Downscale):
        small = max(height // transform.factor, 1), max(width // transform.factor, 1)
        return resized(F.adaptive_avg_pool2d(images, small), (height, width))
    return (images * images.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True).expand_as(images)


def resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def square_resized(images: Tensor, side: int) -> Tensor:
    """The centre crop, resized as LoRAdapter does, because its weights were trained on such crops."""
    height, width = images.shape[2:]
    short = min(height, width)
    top, left = (height - short) // 2, (width - short) // 2
    return pooled_to(images[:, :, top : top + short, left : left + short], side)


def pooled_to(images: Tensor, side: int) -> Tensor:
    if (factor := min(images.shape[2:]) // side) > 1:
        images = F.avg_pool2d(images, factor)
    return F.interpolate(images, (side, side), mode="bilinear")


def truncated_to_bytes(images: Tensor) -> Tensor:
    """uint8 [B, H, W, 3] on the CPU."""
    return ((images + 1) / 2 * 255).to(torch.uint8).movedim(1, -1).contiguous().cpu()


def _blurred(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur along the rows."""
    radius = math.ceil(3 * sigma)
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernel = (-((offsets / sigma) ** 2) / 2).softmax(0).expand(3, 1, 1, -1)
    return F.conv2d(F.pad(images, (radius, radius, 0, 0), mode="replicate"), kernel, groups=3)
