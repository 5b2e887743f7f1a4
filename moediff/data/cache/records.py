"""One sample as the cache stores it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save

from moediff.data.shapes import Size
from moediff.data.source import Features


class Captions(NamedTuple):
    """All that a text-to-image network is conditioned on, for one sample."""

    features: Sequence[Features]  # For each caption.
    text: str  # The first caption.
    original_size: Size

    def packed(self) -> bytes:
        tensors = {
            "original_size": np.array(self.original_size, dtype="<i4"),
            "text": np.frombuffer(self.text.encode(errors="replace"), dtype=np.uint8),
        }
        for number, features in enumerate(self.features):
            # T5's padding is most of a short caption. Networks mask it out, so it is not stored.
            rows = int(np.flatnonzero(features["mask"]).max(initial=0)) + 1 if "mask" in features else None
            for name, values in features.items():
                tensors[f"{number}/{name}"] = np.ascontiguousarray(values[:rows])
        return save(tensors)

    @classmethod
    def of(cls, tensors: Mapping[str, np.ndarray]) -> "Captions":
        """`tensors` are the loaded content of `packed`."""
        features = list[Features]()
        while (prefix := f"{len(features)}/") + "caption" in tensors:
            features.append(
                {key.removeprefix(prefix): one for key, one in tensors.items() if key.startswith(prefix)}
            )
        height, width = tensors["original_size"].tolist()
        return cls(features, tensors["text"].tobytes().decode(), (height, width))


class EncodedSample(NamedTuple):
    moments: np.ndarray  # Its shape is `Plan.moments_shape`.
    label: int | None = None
    captions: bytes = b""  # From `Captions.packed`.
    bucket: int = 0
    was_replaced: bool = False
    image: np.ndarray | None = None  # uint8, not mirrored. Its shape is `Plan.image_shape`.
