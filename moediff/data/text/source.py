"""What every captioned data set offers, and the one that reads a catalog's files."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from moediff.data.images import cover_crop, open_image, scaled_pixels, upright, upright_size
from moediff.data.source import Shape
from moediff.data.text.buckets import Buckets, Size
from moediff.data.text.catalog import Catalog
from moediff.data.text.config import TextDataConfig
from moediff.data.text.many_files import read_each
from moediff.data.unreadable import Substitutes, UnreadableError, check_file_size, decoding
from moediff.data.vae import Vae
from moediff.errors import explain_os_errors

Features = dict[str, np.ndarray]  # A text encoder's output for one caption.


def fit_length(features: Features, length: int) -> Features:
    """Cut T5's features, or repeat their last row under a mask, as PixArt does."""
    if "mask" not in features:
        return features
    caption, mask = features["caption"][:length], features["mask"][:length]
    padding = length - len(mask)
    return {"caption": np.pad(caption, ((0, padding), (0, 0)), "edge"), "mask": np.pad(mask, (0, padding))}


class Reader(NamedTuple):
    """The model that the data are for."""

    shape: Shape  # Of its square samples.
    patch_size: int
    caption_width: int
    vae: Vae | None

    @property
    def image_shape(self) -> Shape:
        return self.vae.image_shape(self.shape) if self.vae else self.shape


class View(NamedTuple):
    """How to read a sample. Each number lies in [0, 1)."""

    mirrored: bool = False
    crop: tuple[float, float] | None = None  # From the top and from the left. None is the centre.
    caption: float | None = 0.0  # Picks one of the captions. None reads them all.

    def pick(self, count: int, first_share: float | None) -> Sequence[int]:
        """The first caption has the chance `first_share`, or else the same as each other one."""
        if self.caption is None or count == 1:
            return range(count)
        if first_share is None:
            return [int(self.caption * count)]
        if self.caption < first_share:
            return [0]
        return [min(1 + int((self.caption - first_share) / (1 - first_share) * (count - 1)), count - 1)]


class CaptionedSample(NamedTuple):
    values: np.ndarray  # float32 [C, H, W]: an image in [-1, 1], or the unscaled mean of its latent
    deviation: np.ndarray | None  # For a stored latent only.
    captions: Sequence[str | Features]
    original_size: Size


class TextSource(Protocol):
    fingerprint: str  # Differs for other data, and survives a move to another path.
    buckets: Buckets
    bucket_of: np.ndarray  # For each sample.

    def __len__(self) -> int: ...

    def read(self, index: int, view: View) -> CaptionedSample: ...

    def caption(self, index: int) -> str:
        """The text of the sample's first caption, also where its features are stored."""


class CatalogSource:
    """An unreadable record makes way for another one, which is cut to the same size."""

    keeps_to_bucket = False

    def __init__(self, catalog: Catalog, config: TextDataConfig, channels: int, buckets: Buckets) -> None:
        self.catalog, self.config, self.channels, self.buckets = catalog, config, channels, buckets
        if len(buckets.sizes) == 1:
            self.bucket_of = np.zeros(len(catalog), dtype=np.int32)
        else:
            self.bucket_of = buckets.nearest(self._sizes())
        self.substitutes = Substitutes(self.bucket_of, config.max_unreadable, self.keeps_to_bucket)
        # Without `bucket_of`, which changes when an unreadable image is mended.
        identity = json.dumps([catalog.fingerprint, config.prompt, buckets.sizes]).encode()
        self.fingerprint = hashlib.sha256(identity).hexdigest()

    def __len__(self) -> int:
        return len(self.catalog)

    def read(self, index: int, view: View) -> CaptionedSample:
        size = self.buckets.sizes[self.bucket_of[index]]

        def read_exactly(candidate: int) -> CaptionedSample:
            values, deviation, original_size = self.read_values(candidate, size, view)
            return CaptionedSample(values, deviation, self.read_captions(candidate, view), original_size)

        return self.substitutes.read(index, read_exactly)

    def caption(self, index: int) -> str:
        return self.catalog[index].captions[0] if self.config.prompt is None else self.config.prompt

    def read_values(self, index: int, size: Size, view: View) -> tuple[np.ndarray, np.ndarray | None, Size]:
        with self.open_image(index) as stored:
            image = upright(stored, self.channels)
            cropped = cover_crop(image, size, self.buckets.resampling, view.crop)
            return scaled_pixels(cropped, view.mirrored), None, (image.height, image.width)

    def read_captions(self, index: int, view: View) -> Sequence[str | Features]:
        if self.config.prompt is not None:
            return [self.config.prompt]
        captions = self.catalog[index].captions
        return [captions[number] for number in view.pick(len(captions), self.config.real_prompt_ratio)]

    @contextmanager
    def open_image(self, index: int) -> Iterator[Image.Image]:
        with (
            self.reading(index, self.catalog.root / self.catalog[index].path) as path,
            open_image(path, self.config.reading) as image,
        ):
            yield image

    @contextmanager
    def reading(self, index: int, path: Path) -> Iterator[Path]:
        """Errors name the record. A lack of rights may strike one host alone, so it replaces nothing."""
        origin = self.catalog[index].origin
        name = f"{path} ({origin})" if origin else path
        with explain_os_errors(f"read {name}"):
            if not path.is_file():
                raise UnreadableError(f"Cannot read {name}: there is no such file.")
            check_file_size(name, path.stat().st_size)
            path.open("rb").close()
        with decoding(name):
            yield path

    def _sizes(self) -> np.ndarray:
        sizes = self.catalog.sizes.copy()
        unlisted = np.flatnonzero(sizes[:, 0] == 0).tolist()
        files = [self.catalog.root / self.catalog[index].path for index in unlisted]
        measured = read_each("image sizes", files, lambda number: self._measure(unlisted[number]))
        for index, size in zip(unlisted, measured, strict=True):
            sizes[index] = size or (1, 1)  # An unreadable one is named and replaced when its turn comes.
        return sizes

    def _measure(self, index: int) -> Size | None:
        with suppress(UnreadableError), self.open_image(index) as image:
            return upright_size(image)
        return None
