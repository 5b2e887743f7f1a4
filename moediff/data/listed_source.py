"""The base of the formats that list their samples at the start, and decode each one when it is read."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from moediff.data.config import DataConfig
from moediff.data.files.catalog import Catalog
from moediff.data.files.file_list import FileList
from moediff.data.files.index import Index, spot_checked, stored_index, watching
from moediff.data.files.threaded_reading import read_each
from moediff.data.files.unreadable import Substitutes, UnreadableError, check_file_size, decoding, read_file
from moediff.data.images import (
    center_crop,
    check_not_too_narrow,
    cover_crop,
    open_image,
    scaled_pixels,
    upright,
    upright_size,
)
from moediff.data.shapes import Size
from moediff.data.source import Features, ModelInput, Sample, Source, View, one_bucket
from moediff.errors import explain_os_errors


class ListedSource(Source):
    """It sorts the samples into buckets, crops them, and replaces those that cannot be read.

    A format lists its samples and then calls `__init__`. It implements `image_file`, or else overrides
    `open_image` for images that are not files, or `read_values` for stored latents.
    """

    substitutes: Substitutes
    replaces_within_bucket = False  # True for stored latents, which cannot be cropped to another size.

    def __init__(
        self,
        config: DataConfig,
        model: ModelInput,
        count: int,
        fingerprint: str,
        *,
        labels: np.ndarray | None = None,
        classes: list[str] | int | None = None,
        max_captions: int = 0,
        sizes: np.ndarray | None = None,
    ) -> None:
        """`classes` are their names or their number. By default the highest label gives their number.

        `sizes` [count, 2] are the images' heights and widths, with zeros for those that are unknown.
        """
        super().__init__(config, model)
        self.labels, self.channels = labels, model.image_shape[0]
        if isinstance(classes, list):
            self.class_names, self.num_classes = classes, len(classes)
        elif labels is not None:
            self.num_classes = classes or int(labels.max()) + 1
        self.max_captions = max_captions if config.prompt is None else 1
        self.bucket_of = one_bucket(count)
        if self.buckets.are_several:
            self.bucket_of = self.buckets.nearest(self._all_sizes(sizes, fingerprint))
        groups = self.bucket_of if labels is None else labels
        self.substitutes = Substitutes(groups, config.max_unreadable, self.replaces_within_bucket)

        # Class-conditional results are published on ADM's crop, and text-to-image ones on PixArt's.
        self.crops_as_adm = not (max_captions or self.buckets.are_several)
        self.fingerprint = fingerprint
        if not self.crops_as_adm:
            # `bucket_of` is left out, because it changes when an unreadable image is fixed.
            identity = json.dumps([fingerprint, config.prompt, self.buckets.sizes])
            self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    def image_file(self, index: int) -> Path:
        """The file that holds the image."""
        raise NotImplementedError

    def open_image(self, index: int) -> AbstractContextManager[Image.Image]:
        """If the content is at fault, here or inside the `with` block, it raises `UnreadableError`."""
        return open_image_file(self.image_file(index), self.config.reading)

    def captions_of(self, index: int) -> Sequence[str]:
        return ()

    def read(self, index: int, view: View) -> Sample:
        size = self.buckets.sizes[self.bucket_of[index]]

        def read_exactly(candidate: int) -> Sample:
            values, std, _, _, original_size = self.read_values(candidate, size, view)
            label = None if self.labels is None else int(self.labels[candidate])
            captions = self.read_captions(candidate, view) if self.max_captions else ()
            return Sample(values, std, label, captions, original_size)

        return self.substitutes.read(index, read_exactly)

    def read_values(self, index: int, size: Size, view: View) -> Sample:
        """The sample at `size` pixels, without its label and captions."""
        with self.open_image(index) as stored:
            if self.crops_as_adm and view.crop is None:
                check_not_too_narrow(stored, size[0])
                image = upright(stored, self.channels)
                cropped = center_crop(image, size[0])
            else:
                image = upright(stored, self.channels)
                cropped = cover_crop(image, size, self.buckets.resampling, view.crop)
            return Sample(scaled_pixels(cropped, view.mirrored), original_size=(image.height, image.width))

    def read_captions(self, index: int, view: View) -> Sequence[str | Features]:
        if self.config.prompt is not None:
            return [self.config.prompt]
        captions = self.captions_of(index)
        return [captions[n] for n in view.pick_captions(len(captions), self.config.real_prompt_ratio)]

    def caption(self, index: int) -> str:
        return next(iter(self.captions_of(index)), "") if self.config.prompt is None else self.config.prompt

    def _all_sizes(self, listed: np.ndarray | None, fingerprint: str) -> np.ndarray:
        sizes = np.zeros((len(self), 2), dtype=np.int32) if listed is None else listed.copy()
        if not len(unknown := np.flatnonzero(sizes[:, 0] == 0)):
            return sizes

        def measured(indices: np.ndarray) -> np.ndarray:
            found = read_each("image sizes", self.measure, indices.tolist())
            return np.array([size or (0, 0) for size in found], dtype=np.int32).reshape(-1, 2)

        def build() -> Index:
            files = {self.image_file(index) for index in spot_checked(unknown.tolist())}
            return {"sizes": measured(unknown)} | watching({*files, *(file.parent for file in files)})

        kind = f"sizes {fingerprint} {zlib.crc32(unknown.data)} {self.config.reading}"
        sizes[unknown] = stored_index(kind, [self.image_file(int(unknown[0]))], build)["sizes"]
        unreadable = np.flatnonzero(sizes[:, 0] == 0)
        sizes[unreadable] = measured(unreadable)  # They may have been fixed.
        return sizes.clip(min=1)  # An unreadable image is reported and replaced when it is read.

    def measure(self, index: int) -> Size | None:
        with suppress(UnreadableError), self.open_image(index) as image:
            return upright_size(image)
        return None


class ArraySource(ListedSource):
    """A small data set of labelled images that is held in memory."""

    fingerprint_covers_images = True

    def __init__(
        self,
        config: DataConfig,
        model: ModelInput,
        images: np.ndarray,
        labels: np.ndarray,
        class_names: list[str] | None = None,
    ) -> None:
        """`images` is uint8 [N, H, W] or [N, H, W, 3]. `labels` [N] count from 0."""
        self.images, sizes = images, np.broadcast_to(images.shape[1:3], (len(images), 2))
        fingerprint = hashlib.sha256(images.tobytes() + labels.astype("<i8").tobytes()).hexdigest()
        super().__init__(
            config, model, len(images), fingerprint, labels=labels, classes=class_names, sizes=sizes
        )

    @contextmanager
    def open_image(self, index: int) -> Iterator[Image.Image]:
        with decoding(f"image {index} of {self.config.path}"):
            yield Image.fromarray(self.images[index])


class FileSource(ListedSource):
    """One file for each sample, with or without a label."""

    def __init__(self, config: DataConfig, model: ModelInput, files: FileList) -> None:
        self.files = files
        super().__init__(
            config, model, len(files), files.fingerprint, labels=files.labels, classes=files.classes
        )

    def image_file(self, index: int) -> Path:
        return self.files.file(index)

    def describe_files(self) -> str:
        has_numbers = isinstance(self.files.classes, int)
        return f" (labels from {self.files.root / 'dataset.json'})" if has_numbers else ""


class CatalogSource(ListedSource):
    """Captioned images that a `Catalog` names. A file that is missing counts as unreadable."""

    def __init__(self, config: DataConfig, model: ModelInput, catalog: Catalog) -> None:
        self.catalog, most = catalog, int(catalog.index["caption_counts"].max())
        super().__init__(
            config, model, len(catalog), catalog.fingerprint, max_captions=most, sizes=catalog.sizes
        )

    def image_file(self, index: int) -> Path:
        return self.catalog.root / self.catalog[index].path

    def captions_of(self, index: int) -> Sequence[str]:
        return self.catalog[index].captions

    def open_image(self, index: int) -> AbstractContextManager[Image.Image]:
        return open_listed_image(self.image_file(index), self.catalog[index].origin, self.config.reading)


@contextmanager
def listed_file(path: Path, origin: str) -> Iterator[Path]:
    """Errors inside the block name the file and `origin`, the record that lists it."""
    name = f"{path} ({origin})"
    # A permission error may affect one host alone, so it stops the job instead of replacing the sample.
    with explain_os_errors(f"read {name}"):
        if not path.is_file():
            raise UnreadableError(f"Cannot read {name}: there is no such file.")
        check_file_size(name, path.stat().st_size)
        path.open("rb").close()
    with decoding(name):
        yield path


@contextmanager
def open_listed_image(path: Path, origin: str, reading: int) -> Iterator[Image.Image]:
    with listed_file(path, origin), open_image(path, reading) as image:
        yield image


@contextmanager
def open_image_file(path: Path, reading: int) -> Iterator[Image.Image]:
    content = read_file(path)
    with decoding(path), open_image(content, reading) as image:
        yield image
