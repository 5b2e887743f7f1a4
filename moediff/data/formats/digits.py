"""`data.kind=digits` and `captioned_digits`: scikit-learn's 1,797 digits, by Alpaydin and Kaynak."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from moediff.data.config import DataConfig
from moediff.data.files.catalog import Catalog, Record, pack_records
from moediff.data.listed_source import ArraySource, CatalogSource
from moediff.data.source import ModelInput

DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
PHRASINGS = ("a handwritten {name}", "the digit {name}", "the number {digit}")


class DigitsSource(ArraySource):
    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        super().__init__(config, model, *_load_digits())


class CaptionedDigitsSource(CatalogSource):
    """Each image has three captions, which are made from its label."""

    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        self.images, labels = _load_digits()
        records = (
            Record(
                str(number),
                [phrasing.format(name=DIGIT_NAMES[digit], digit=digit) for phrasing in PHRASINGS],
                size=(8, 8),
            )
            for number, digit in enumerate(labels)
        )
        super().__init__(config, model, Catalog(Path(), pack_records(records)))

    @contextmanager
    def open_image(self, index: int) -> Iterator[Image.Image]:
        yield Image.fromarray(self.images[index])


def _load_digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits  # It is slow to import, and only the demos need it.

    digits = load_digits()
    return np.round(digits.images * (255 / 16)).astype(np.uint8), digits.target
