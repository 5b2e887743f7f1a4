"""Downscaled pixels as features. They need no download, and suit small images such as the digits."""

import numpy as np
import torch

from moediff import __version__
from moediff.errors import UserError
from moediff.tools.evaluation.network import Features, Identity

DEFAULT_SIDE, MAX_SIDE = 8, 32


class Pixels:
    distance_name = "FD-pixels"
    spatial_width: int | None = None

    def __init__(self, device: torch.device, side: int | None = None) -> None:
        self.device, self.side = device, side or DEFAULT_SIDE
        if self.side > MAX_SIDE:
            raise UserError(
                f"Pixel features of side {self.side} would need too large a covariance. "
                f"Set the input size to at most {MAX_SIDE}."
            )
        self.pooled_width = 3 * self.side**2
        self.identity = Identity("pixels", "pixels", f"moediff {__version__}", "", self.side)

    def __call__(self, images: np.ndarray) -> Features:
        pixels = torch.tensor(images, device=self.device).permute(0, 3, 1, 2) / 255
        return Features(torch.nn.functional.adaptive_avg_pool2d(pixels, self.side).flatten(1))
