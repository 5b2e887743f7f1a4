"""An image with each patch in the colour of the expert that took it."""

import math
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from moediff.tools.report.embedded_images import embedded

# Paul Tol's "muted" scheme, which colour-blind readers can tell apart. Further experts get stripes.
COLOURS = ("#CC6677", "#332288", "#DDCC77", "#117733", "#88CCEE", "#882255", "#44AA99", "#999933", "#AA4499")
UNCONDITIONAL_COLOUR = "#FFFFFF"
TINT = 0.5
STRIPE = (255, 255, 255, 150)
MAP_PIXELS, MIN_PATCH_PIXELS, SWATCH_PIXELS = 256, 22, 56
MAX_BANDS = 4


def draw_map(sample: np.ndarray, gates: np.ndarray) -> Image.Image:
    """`sample` is uint8 [H, W, 3], and `gates` [T, E + 1] as in `BlockRouting`."""
    height, width, _ = sample.shape
    grid = math.isqrt(len(gates) * width // height)  # The patches in a row.
    size = max(MAP_PIXELS // grid, MIN_PATCH_PIXELS)
    image = enlarged(sample, grid * size).convert("L").convert("RGBA")  # Grey, so colours mean experts.
    for patch, row in enumerate(gates):
        strongest_first = np.argsort(-row, kind="stable")[: (~np.isneginf(row)).sum()]
        mark = _mark(tuple(strongest_first[:MAX_BANDS].tolist()), len(row) - 1, size, max(9, size // 4))
        image.alpha_composite(mark, (patch % grid * size, patch // grid * size))
    return image.convert("RGB")


def enlarged(sample: np.ndarray, pixels: int = MAP_PIXELS) -> Image.Image:
    """`pixels` is the new width."""
    height, width, _ = sample.shape
    method = Image.Resampling.NEAREST if pixels >= 2 * width else Image.Resampling.LANCZOS
    return Image.fromarray(sample).resize((pixels, pixels * height // width), method)


def swatch(experts: tuple[int, ...], num_experts: int) -> str:
    """For the legend: a grey patch that `experts` took."""
    ground = Image.new("RGBA", (SWATCH_PIXELS, SWATCH_PIXELS), "gray")
    ground.alpha_composite(_mark(experts, num_experts, SWATCH_PIXELS, SWATCH_PIXELS // 2))
    return embedded(ground.convert("RGB"))


def _colour(expert: int, num_experts: int) -> tuple[int, ...]:
    """Expert `num_experts` is the unconditional one."""
    return ImageColor.getrgb(
        UNCONDITIONAL_COLOUR if expert == num_experts else COLOURS[expert % len(COLOURS)]
    )


@lru_cache(maxsize=1024)
def _mark(experts: tuple[int, ...], num_experts: int, size: int, text_size: int) -> Image.Image:
    """A band for each expert, with the number of the first. The rim is opaque, so its colour is true."""
    mark = np.zeros((size, size, 4), dtype=np.uint8)
    if not experts:
        return Image.fromarray(mark)
    y, x = np.mgrid[:size, :size]
    for band, expert in enumerate(experts):
        inside = x * len(experts) // size == band
        mark[inside] = (*_colour(expert, num_experts), round(255 * TINT))
        if (lap := expert // len(COLOURS)) and expert != num_experts:
            across = (x + y, x - y, y, x)[(lap - 1) % 4]
            mark[inside & (across * 16 // size % 4 == 0)] = STRIPE
    is_rim = np.minimum(np.minimum(x, y), size - 1 - np.maximum(x, y)) < max(1, size // 24)
    mark[is_rim, 3] = 255
    image = Image.fromarray(mark)
    image.paste(_number(experts[0], num_experts, text_size))
    return image


@cache
def _number(expert: int, num_experts: int, text_size: int) -> Image.Image:
    text, font = "U" if expert == num_experts else str(expert), ImageFont.load_default(text_size)
    colour = _colour(expert, num_experts)
    chip = Image.new("RGB", (round(font.getlength(text) + text_size / 2.5), round(1.15 * text_size)), colour)
    ink = "black" if np.dot(colour, (0.3, 0.59, 0.11)) > 125 else "white"
    ImageDraw.Draw(chip).text((chip.width / 2, chip.height / 2), text, ink, font, anchor="mm")
    return chip
