"""Small data sets, held in memory."""

import hashlib

import numpy as np
from PIL import Image

from moediff.data.images import image_to_sample
from moediff.data.source import Sample, Shape


class ArraySource:
    class_names: list[str] | None = None

    def __init__(self, images: np.ndarray, labels: np.ndarray, shape: Shape) -> None:
        """`images` is uint8 [N, H, W] or [N, H, W, 3]; `labels` [N] count from 0."""
        self.images, self.labels, self.shape = images, labels, shape
        self.num_classes = int(labels.max()) + 1
        self.fingerprint = hashlib.sha256(images.tobytes() + labels.astype("<i8").tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.images)

    def read(self, index: int, mirrored: bool) -> Sample:
        values = image_to_sample(Image.fromarray(self.images[index]), self.shape, mirrored)
        return Sample(values, int(self.labels[index]))


def digits_source(shape: Shape) -> ArraySource:
    """The 1,797 handwritten digits of Alpaydin and Kaynak that come with scikit-learn."""
    from sklearn.datasets import load_digits  # Slow to import, and only the demo needs it.

    digits = load_digits()
    return ArraySource(np.round(digits.images * (255 / 16)).astype(np.uint8), digits.target, shape)
