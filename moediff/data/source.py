"""What every data set offers."""

from typing import NamedTuple, Protocol

import numpy as np

Shape = tuple[int, int, int]  # channels, height, width


class Sample(NamedTuple):
    values: np.ndarray  # float32 [C, H, W]: an image in [-1, 1], or the unscaled mean of its latent
    label: int
    deviation: np.ndarray | None = None  # For a cached latent only.


class Source(Protocol):
    num_classes: int
    class_names: list[str] | None  # By label, where the data name their classes.
    fingerprint: str  # Differs for other data, and survives a move to another path.

    def __len__(self) -> int: ...

    def read(self, index: int, mirrored: bool) -> Sample: ...


def spell_shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
