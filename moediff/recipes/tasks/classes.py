"""Labelled images or latents, for our DiT and for networks that pass over the label."""

import numpy as np

from moediff.data.config import DataConfig, VaeConfig
from moediff.data.opening import open_source, vae_for
from moediff.data.source import spell_shape
from moediff.data.stream import Batch, Example
from moediff.data.vae import load_vae
from moediff.diffusion.objective import Condition
from moediff.families.base.family import Family
from moediff.recipes.tasks.task import Task


class ClassTask(Task):
    def __init__(self, network: Family, data: DataConfig, vae: VaeConfig | None) -> None:
        vae = vae_for(data, vae)
        # Synthetic latents stand for no images, so a timing run needs no download.
        self.vae, loaded = load_vae(vae) if vae and data.kind != "synthetic" else (None, None)
        self.data, self.shape, self.resolved = data, network.sample_shape, {"vae": loaded} if vae else {}
        self.source = open_source(data, self.shape, network.num_classes or 1, self.vae)
        # A host that may list the files but not read them is refused now.
        self.has_images = self.source.read(0, mirrored=False).deviation is None
        self.fingerprint, self.class_names = self.source.fingerprint, self.source.class_names
        self.serve(network)

    def serve(self, network: Family) -> None:
        """Again, once a new network has taken its class count from the data."""
        self.num_classes, self.conditioning = network.num_classes, network.conditioning()

    def __len__(self) -> int:
        return len(self.source)

    def describe(self) -> str:
        data = self.data
        origin = "synthetic (random numbers, good for timing only)" if data.kind == "synthetic" else data.path
        return (
            f"{origin or data.kind}, {len(self):,} samples of {spell_shape(self.shape)} "
            f"in {self.source.num_classes} classes"
        )

    def read(self, index: int, random: np.random.Generator | None, drop_probability: float) -> Example:
        flip, drop = (1, 1) if random is None else random.random(2)
        sample = self.source.read(index, self.data.flip and flip < 0.5)
        label = self.num_classes if self.num_classes and drop < drop_probability else sample.label
        example = {"data": sample.values, "label": np.array(label)}
        return example if sample.deviation is None else example | {"deviation": sample.deviation}

    def condition(self, batch: Batch) -> Condition:
        return {"label": batch["label"]} if self.num_classes else {}
