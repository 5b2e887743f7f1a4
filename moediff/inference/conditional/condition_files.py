"""The files that hold conditions: images, or what an encoder has made of them."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moediff.adapters.conditional.encoders import Encoder
from moediff.data.files.listing import files_in, natural_order
from moediff.data.files.skipped import SkippedFiles
from moediff.data.files.unreadable import check_file_size, decoding
from moediff.data.image_formats import image_formats
from moediff.data.images import (
    cover_crop,
    decode_image,
    open_image,
    scaled_pixels,
    upright,
)
from moediff.data.shapes import Shape
from moediff.errors import UserError, explain_os_errors
from moediff.inference.conditional.adapter_setup import AdapterSetup

ARRAY_SUFFIX = ".npy"


class ConditionFiles:
    """One file, or the files of a folder in natural order, so that 2.png comes before 10.png."""

    def __init__(self, path: Path, setup: AdapterSetup, made_by: Encoder | None = None) -> None:
        """With `made_by`, the files hold that encoder's output, as arrays or as images of maps."""
        self.setup, self.made_by = setup, made_by
        suffixes = image_formats().suffixes + ((ARRAY_SUFFIX,) if made_by else ())
        with explain_os_errors(f"read {path}"):
            if not path.exists():
                raise UserError(f"{path} does not exist. Give an image, or a folder of images.")
            self.files = _listed(path, suffixes) if path.is_dir() else [path]
        if not self.files:
            raise UserError(
                f"{path} has no images{' or .npy files' * bool(made_by)}. Subfolders are not read."
            )

    def __len__(self) -> int:
        return len(self.files)

    def read(self, index: int) -> Tensor:
        file = self.files[index]
        with decoding(file):
            return torch.from_numpy(np.ascontiguousarray(self._values(file), dtype=np.float32))

    def digest(self) -> str:
        """A hash of all the conditions.

        It reads every file, so a bad one is refused before any work is done.
        """
        digest = hashlib.sha256()
        for index in range(len(self)):
            digest.update(self.read(index).numpy().data)
        return digest.hexdigest()[:16]

    def _values(self, file: Path) -> np.ndarray:
        check_file_size(file, file.stat().st_size)
        encoder = self.made_by
        if encoder is None:
            return self._image(file, self.setup.image_shape)
        height, width = encoder.map_size(self.setup.image_shape)
        shape = (encoder.width,) if encoder.width else (3, height, width)
        if file.suffix.lower() == ARRAY_SUFFIX:
            values = np.load(file, mmap_mode="r", allow_pickle=False)
            if values.shape not in (shape, (1, *shape)):
                raise ValueError(f"its shape is {values.shape}, and the encoder's output has {shape}")
            if not np.isfinite(values).all():
                raise ValueError("it holds values that are not finite")
            return np.array(values).reshape(shape)
        if encoder.width:
            raise ValueError(f"the encoder makes vectors, so give a {ARRAY_SUFFIX} file")
        return encoder.lowest + (self._image(file, (3, height, width)) + 1) / 2 * (1 - encoder.lowest)

    def _image(self, file: Path, shape: Shape) -> np.ndarray:
        """The image, cropped and resized as the base's training images are."""
        if self.setup.network.condition == "label":  # Labelled images get the crop of ADM.
            return decode_image(file.read_bytes(), shape, mirrored=False)
        with open_image(file) as image:
            cropped = cover_crop(upright(image, shape[0]), shape[1:], Image.Resampling.BILINEAR)
        return scaled_pixels(cropped, mirrored=False)


def _listed(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    skipped = SkippedFiles()
    names = files_in(folder, suffixes, skipped)
    skipped.report(folder)
    return sorted((folder / name for name in names), key=natural_order)
