"""scikit-learn's handwritten digits, with captions made from their labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from moediff.data.arrays import digits_source
from moediff.data.text.buckets import Buckets
from moediff.data.text.catalog import Catalog, Record, pack_records
from moediff.data.text.config import TextDataConfig
from moediff.data.text.source import CatalogSource

DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
PHRASINGS = ("a handwritten {name}", "the digit {name}", "the number {digit}")


class CaptionedDigits(CatalogSource):
    def __init__(self, config: TextDataConfig, channels: int, buckets: Buckets) -> None:
        digits = digits_source((1, 8, 8))
        self.images = digits.images
        records = (
            Record(
                str(number),
                [phrasing.format(name=DIGIT_NAMES[digit], digit=digit) for phrasing in PHRASINGS],
                size=(8, 8),
            )
            for number, digit in enumerate(digits.labels)
        )
        super().__init__(Catalog(Path(), pack_records(records)), config, channels, buckets)

    @contextmanager
    def open_image(self, index: int) -> Iterator[Image.Image]:
        yield Image.fromarray(self.images[index])
