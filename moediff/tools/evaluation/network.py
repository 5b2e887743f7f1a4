"""The interface of a feature network."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor


class Features(NamedTuple):
    """Each tensor has one row for each image."""

    pooled: Tensor
    spatial: Tensor | None = None
    logits: Tensor | None = None


@dataclass(frozen=True)
class Identity:
    """The description of a network that is stored with its scores.

    Figures from different weights cannot be compared.
    """

    features: str
    name: str
    library: str
    sha256: str  # Empty if it has no weights.
    input_size: int

    def describe(self) -> str:
        weights = f" (SHA-256 {self.sha256[:8]}, {self.library})" if self.sha256 else ""
        return f"{self.name}{weights} at {self.input_size}×{self.input_size}"

    def settings(self) -> dict[str, Any]:
        """What decides the features, wherever the weights lie."""
        return {"features": self.features, "network": self.sha256[:8], "input_size": self.input_size}


class Network(Protocol):
    identity: Identity
    device: torch.device
    distance_name: str
    pooled_width: int
    spatial_width: int | None  # Only Inception has these features, and statistics in ADM's files.

    def __call__(self, images: np.ndarray) -> Features:
        """The features of uint8 images [B, H, W, 3]."""
