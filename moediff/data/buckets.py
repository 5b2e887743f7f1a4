"""Aspect-ratio buckets: the few sizes that images of every shape are cropped to (Chen et al., PixArt-α)."""

from dataclasses import dataclass

import numpy as np
from PIL.Image import Resampling

from moediff.data.shapes import Size

# Heights and widths in units of 64 pixels, for the area of a square of 1,024 and of 2,880.
# fmt: off
UNIT = 64
_TABLE_1024 = (
    (8, 32), (8, 31), (8, 30), (8, 29), (9, 28), (9, 27), (9, 26), (10, 25), (10, 24), (11, 23),
    (11, 22), (11, 21), (12, 21), (12, 20), (13, 19), (13, 18), (14, 18), (14, 17), (15, 17), (15, 16),
    (16, 16), (16, 15), (17, 15), (17, 14), (18, 14), (18, 13), (19, 13), (20, 12), (21, 12), (22, 11),
    (23, 11), (24, 10), (25, 10), (26, 9), (27, 9), (28, 9), (29, 8), (30, 8), (31, 8), (32, 8),
)
_TABLE_2880 = (
    (22, 90), (22, 87), (22, 84), (22, 81), (25, 78), (25, 75), (25, 73), (28, 70), (28, 67), (30, 64),
    (30, 61), (30, 59), (33, 60), (33, 56), (36, 53), (36, 50), (39, 50), (39, 47), (42, 47), (42, 45),
    (45, 45), (45, 42), (47, 42), (47, 39), (50, 39), (50, 36), (53, 36), (56, 33), (60, 33), (61, 30),
    (64, 30), (67, 28), (70, 28), (73, 25), (75, 25), (78, 25), (81, 22), (84, 22), (87, 22), (90, 22),
)
# fmt: on
# PixArt's tables name each bucket by its ratio, rounded to two decimals. These five are the exceptions.
_ODD_KEYS = {(22, 90): 0.25, (22, 87): 0.26, (22, 84): 0.27, (22, 81): 0.28, (90, 22): 4.0}


@dataclass(frozen=True)
class Buckets:
    ratios: tuple[float, ...]  # Height over width, ascending.
    sizes: tuple[Size, ...]  # In pixels.
    resampling: Resampling

    @property
    def are_several(self) -> bool:
        return len(self.sizes) > 1

    @classmethod
    def single(cls, size: Size) -> "Buckets":
        return cls((size[0] / size[1],), (size,), Resampling.BILINEAR)

    @classmethod
    def table(cls, side: int, multiple: int) -> "Buckets":
        """PixArt's 40 buckets, each with an area of about `side`², and sides divisible by `multiple`."""
        table, unit = (_TABLE_2880, UNIT) if side == 2880 else (_TABLE_1024, UNIT * side / 1024)

        def pixels(units: int) -> int:
            return max(1, round(units * unit / multiple)) * multiple

        return cls(
            tuple(_ODD_KEYS.get(size, round(size[0] / size[1], 2)) for size in table),
            tuple((pixels(height), pixels(width)) for height, width in table),
            Resampling.LANCZOS if side >= 2048 else Resampling.BICUBIC,
        )

    def nearest(self, sizes: np.ndarray) -> np.ndarray:
        """The bucket of each of `sizes` [N, 2].

        As in PixArt, distances are compared in float64 and the smaller ratio wins a tie. Comparing with
        midpoints would round differently, and put a 4:5 image in another bucket than its stored latent.
        """
        keys, ratios = np.array(self.ratios), sizes[:, 0] / sizes[:, 1]
        above = np.searchsorted(keys, ratios).clip(max=len(keys) - 1)
        below = (above - 1).clip(min=0)
        is_below = np.abs(keys[below] - ratios) <= np.abs(keys[above] - ratios)
        return np.where(is_below, below, above).astype(np.int32)
