"""A fixed sample of a data set, as images to score against or to take conditions from."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from moediff.data.images import cover_crop, samples_to_bytes, scaled_pixels
from moediff.data.shapes import Shape
from moediff.data.source import Sample, Source, View
from moediff.seeding import random_stream

PROBES = 16  # The images that tell apart two sets with the same file names.


class DataImages:
    """Up to `count` of the source's samples, cropped to `shape` [C, H, W]. Latents are decoded."""

    def __init__(self, source: Source, count: int, shape: Shape, device: torch.device) -> None:
        self.source, self.image_shape, self.device = source, shape, device
        self.path = source.config.path or source.config.kind
        self.shape = (*shape[1:], shape[0])
        self.indices = np.sort(fixed_sample(len(source), count))
        self.fingerprint = source.fingerprint
        if source.model.vae and source.read(int(self.indices[0]), View()).std is not None:
            self.fingerprint += source.model.vae.fingerprint()
        if not source.fingerprint_covers_images:
            self.fingerprint += self._probe_checksum()
        self.modified = 0

    def __len__(self) -> int:
        return len(self.indices)

    def batches(self, size: int, part: int = 0, parts: int = 1) -> Iterator[np.ndarray]:
        for start in range(part * size, len(self), parts * size):
            samples = (self.source.read(int(index), View()) for index in self.indices[start : start + size])
            yield samples_to_bytes(
                np.stack([fitted(self._image(each), self.image_shape) for each in samples])
            )

    def _probe_checksum(self) -> str:
        """Latents are not decoded for it, because that rounds differently on other hardware."""
        probes = self.indices[fixed_sample(len(self), PROBES)]
        values = (self.source.read(int(index), View()).values.tobytes() for index in probes)
        return hashlib.sha256(b"".join(values)).hexdigest()

    def _image(self, sample: Sample) -> np.ndarray:
        if sample.std is None or (vae := self.source.model.vae) is None:
            return sample.values
        mean = torch.tensor(sample.values[None], device=self.device)
        zero = torch.zeros_like(mean)
        return vae.decode(vae.latents(mean, zero, zero))[0].float().cpu().numpy()


def fixed_sample(total: int, count: int) -> Sequence[int]:
    """Up to `count` numbers below `total` in random order. The choice does not depend on the run's seed."""
    return random_stream(0, "eval").choice(total, min(count, total), replace=False).tolist()


def fitted(image: np.ndarray, shape: Shape) -> np.ndarray:
    """An image [C, H, W] in [-1, 1] of another bucket or size is resized and cropped to `shape`."""
    if image.shape == shape:
        return image
    pixels = samples_to_bytes(image[None])[0]
    whole = Image.fromarray(pixels[..., 0] if shape[0] == 1 else pixels)
    return scaled_pixels(cover_crop(whole, shape[1:], Image.Resampling.BICUBIC), mirrored=False)
