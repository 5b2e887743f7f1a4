"""The images that a run samples from time to time, for its classes or for its prompts."""

import numpy as np

from moediff.data.grids import make_grid
from moediff.data.shapes import Shape
from moediff.engine.recipe_outputs import Preview
from moediff.inference.generation import ImageMaker
from moediff.recipes.training_data.data import TrainingData

PREVIEW_IMAGES = 40
PREVIEW_PIXELS = 2**20  # The most for one pass of a text-to-image network. A large one gets each prompt once.


def images_at_once(shape: Shape) -> int:
    return min(max(1, PREVIEW_PIXELS // (shape[1] * shape[2])), PREVIEW_IMAGES)


def sample_preview(data: TrainingData, maker: ImageMaker, seed: int) -> Preview | None:
    if data.captions is None:
        return Preview(make_grid(maker.numbered_images(seed, range(PREVIEW_IMAGES)), len(maker.prompts)))
    if not (prompts := data.captions.prompts):
        return None
    at_once = images_at_once(data.source.model.image_shape)
    numbers = range(len(prompts) * max(1, at_once // len(prompts)))
    images = np.concatenate(
        [maker.numbered_images(seed, numbers[start : start + at_once]) for start in numbers[::at_once]]
    )
    captioned = [
        (prompt, make_grid(images[first :: len(prompts)], 1)) for first, prompt in enumerate(prompts)
    ]
    return Preview(make_grid(images, len(prompts)), captioned)
