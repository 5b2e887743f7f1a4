"""What happens to pictures [B, 3, H, W] in [-1, 1] before an encoder sees them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.models.conditional.config import Blur, Downscale, Transform

LUMA = (0.299, 0.587, 0.114)


def transformed(pictures: Tensor, transform: Transform) -> Tensor:
    """Each takes something away that an adapter should not learn to copy. The size stays."""
    height, width = pictures.shape[2:]
    if isinstance(transform, Blur):
        return _blurred(_blurred(pictures, transform.sigma).mT, transform.sigma).mT
    if isinstance(transform, Downscale):
        small = max(height // transform.factor, 1), max(width // transform.factor, 1)
        return resized(F.adaptive_avg_pool2d(pictures, small), (height, width))
    return (pictures * pictures.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True).expand_as(pictures)


def resized(pictures: Tensor, size: tuple[int, int]) -> Tensor:
    if pictures.shape[2:] == size:
        return pictures
    return F.interpolate(pictures, size, mode="bilinear", antialias=True)


def square_resized(pictures: Tensor, side: int) -> Tensor:
    """The middle square, resized as LoRAdapter does: its weights were trained on this."""
    height, width = pictures.shape[2:]
    short = min(height, width)
    top, left = (height - short) // 2, (width - short) // 2
    return pooled_to(pictures[:, :, top : top + short, left : left + short], side)


def pooled_to(pictures: Tensor, side: int) -> Tensor:
    if (factor := min(pictures.shape[2:]) // side) > 1:
        pictures = F.avg_pool2d(pictures, factor)
    return F.interpolate(pictures, (side, side), mode="bilinear")


def truncated_to_bytes(pictures: Tensor) -> Tensor:
    """uint8 [B, H, W, 3] on the CPU."""
    return ((pictures + 1) / 2 * 255).to(torch.uint8).movedim(1, -1).contiguous().cpu()


def _blurred(pictures: Tensor, sigma: float) -> Tensor:
    """Along the rows."""
    radius = math.ceil(3 * sigma)
    offsets = torch.arange(-radius, radius + 1, device=pictures.device)
    kernel = (-((offsets / sigma) ** 2) / 2).softmax(0).expand(3, 1, 1, -1)
    return F.conv2d(F.pad(pictures, (radius, radius, 0, 0), mode="replicate"), kernel, groups=3)
