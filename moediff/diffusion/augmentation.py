"""Non-leaking augmentation (Karras et al. 2022, appendix F.2).

The network is conditioned on a label that describes the transform. Sampling passes the identity's label,
which is all zeros, so generated images are not augmented.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

OCTAVES = 0.2  # The std of a zoom or a stretch, in octaves.
SHIFT = 1 / 8  # The std of a shift, as a fraction of the image's size.


class Augmentation(NamedTuple):
    flip_x: bool = False
    flip_y: bool = False
    zoom: float = 0.0
    angle: float = 0.0
    stretch: float = 0.0
    stretch_axis: float = 0.0
    shift_x: float = 0.0
    shift_y: float = 0.0

    @classmethod
    def draw(cls, random: np.random.Generator, probability: float) -> "Augmentation":
        """The left-right flip is always enabled. Each other transform is enabled with `probability`."""
        flips, zooms, turns, stretches, shifts = random.random(5) < probability
        flip_x, flip_y, is_oblique = random.random(3) < 0.5
        zoom, stretch, shift_x, shift_y = random.standard_normal(4)
        angle, axis = random.uniform(-math.pi, math.pi, 2)
        return cls(
            flip_x,
            flips and flip_y,
            zooms * zoom,
            turns * angle,
            stretches * stretch,
            (stretches and is_oblique) * axis,
            shifts * shift_x,
            shifts * shift_y,
        )

    def label(self) -> np.ndarray:
        turn = math.cos(self.angle) - 1, math.sin(self.angle)
        stretch = self.stretch * math.cos(self.stretch_axis), self.stretch * math.sin(self.stretch_axis)
        entries = self.flip_x, self.flip_y, self.zoom, *turn, *stretch, self.shift_x, self.shift_y
        return np.array(entries, dtype=np.float32)

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Transform a float32 image [C, H, W]."""
        image = image[:, :: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1].copy()
        if not any((self.zoom, self.angle, self.stretch, self.shift_x, self.shift_y)):
            return image
        size = np.array(image.shape[:0:-1])  # Points are (x, y), from the centre.
        half = (size - 1) / 2
        points = np.stack(np.meshgrid(*map(np.arange, size)), axis=-1) - half
        sources = (points - SHIFT * size * (self.shift_x, self.shift_y)) @ self._to_source().T
        grid = torch.from_numpy(sources / half).float()
        # Bilinear interpolation would blur fine detail by an amount that the label does not describe.
        warped = F.grid_sample(
            torch.from_numpy(image)[None], grid[None], "bicubic", "reflection", align_corners=True
        )
        return warped[0].numpy()

    def _to_source(self) -> np.ndarray:
        factor, axis = 2 ** (OCTAVES * self.stretch), _rotation(self.stretch_axis)
        stretch = axis.T @ np.diag([1 / factor, factor]) @ axis
        return 2 ** (-OCTAVES * self.zoom) * _rotation(self.angle) @ stretch


LABEL_SIZE = len(Augmentation().label())


def _rotation(angle: float) -> np.ndarray:
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
