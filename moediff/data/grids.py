"""Grids of images. Each image is uint8 [H, W, C], and latents show their first three channels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

CELL_PIXELS = 56  # Smaller images are enlarged so that they can be seen.
GAP = 2


def make_grid(images: np.ndarray, num_classes: int, columns: int | None = None) -> Image.Image:
    """The labels should cycle through the classes. With few classes, each column then shows one class."""
    columns = min(len(images), columns or 20 // num_classes * num_classes or 10)
    zoom = max(1, CELL_PIXELS // images.shape[2])
    return _tiled([list(images[column::columns]) for column in range(columns)], zoom)


def sheet(columns: Sequence[Sequence[np.ndarray]]) -> Image.Image:
    """Columns of conditioning images above their predictions, each at least `CELL_PIXELS` wide."""
    return _tiled(columns, zoom=-(-CELL_PIXELS // columns[0][-1].shape[1]))


def _tiled(columns: Sequence[Sequence[np.ndarray]], zoom: int) -> Image.Image:
    """Every tile gets the size of the first column's last image, times `zoom`."""
    height, width = columns[0][-1].shape[:2]
    step_x, step_y = width * zoom + GAP, height * zoom + GAP
    mode = "RGB" if any(pixels.shape[2] >= 3 for column in columns for pixels in column) else "L"
    image = Image.new(mode, (len(columns) * step_x + GAP, max(map(len, columns)) * step_y + GAP), "dimgray")
    for x, column in enumerate(columns):
        for y, pixels in enumerate(column):
            tile = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
            tile = tile.resize((width * zoom, height * zoom), Image.Resampling.BOX)
            image.paste(tile, (GAP + x * step_x, GAP + y * step_y))
    return image
