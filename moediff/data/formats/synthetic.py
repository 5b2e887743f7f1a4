"""`data.kind=synthetic`: random samples, for measuring speed and for testing a cluster that has no data."""

import numpy as np

from moediff.data.config import DataConfig
from moediff.data.source import ModelInput, Sample, Source, View, one_bucket
from moediff.seeding import random_stream

LENGTH = 2**20
DOWNSCALE = 8  # That of Stable Diffusion's VAE. No VAE is loaded for synthetic data.


class SyntheticSource(Source):
    fingerprint = "synthetic"
    stores_images = True

    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        super().__init__(config, model)
        self.num_classes, self.bucket_of = model.num_classes, one_bucket(LENGTH)

    def read(self, index: int, view: View) -> Sample:
        values = random_stream(0, "synthetic", index).standard_normal(self.model.shape, np.float32)
        return Sample(values, label=index % self.num_classes)

    def read_image(self, index: int, view: View) -> np.ndarray:
        channels, height, width = shape = self.model.shape
        if channels not in (1, 3):
            shape = 3, height * DOWNSCALE, width * DOWNSCALE
        return random_stream(0, "synthetic image", index).integers(256, size=shape, dtype=np.uint8)
