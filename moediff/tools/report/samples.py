"""The clean samples on which routing is measured: the run's data, or else samples from its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.checkpoint.manifest import IMPORTED, RunState
from moediff.config.section import validate
from moediff.console import progress_bar
from moediff.data.config import DataConfig
from moediff.data.encoders.vae import Vae, load_vae
from moediff.data.stream import collate
from moediff.errors import UserError, explain_os_errors
from moediff.families.base.stored import StoredModel
from moediff.inference.generation import ImageMaker, as_images
from moediff.recipes.training_data.data import TrainingData
from moediff.recipes.training_data.examples import NoisedExamples
from moediff.seeding import random_stream

MAX_CLASSES = 20


@dataclass(frozen=True)
class Samples:
    values: Tensor  # [N, C, H, W], as the model sees them.
    labels: Tensor  # [N]
    vae: Vae | None
    class_names: list[str] | None
    origin: str  # For the page.

    def images(self, indices: Sequence[int]) -> np.ndarray:
        """uint8 [N, H, W, 3]. Latents without a VAE show their first channels."""
        pixels = as_images(self.values[list(indices)], self.vae)
        return pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1].repeat(3, axis=-1)


def find_samples(stored: StoredModel, state: RunState | None, model: Any, count: int, group: int) -> Samples:
    try:
        with explain_os_errors("read the data"):
            return _from_data(stored, state, count, group, model.device)
    except UserError as error:
        return _from_model(stored, model, count, group, str(error))


def _from_data(
    stored: StoredModel, state: RunState | None, count: int, group: int, device: torch.device
) -> Samples:
    if state is None or not state.config.get("data"):
        raise UserError("The folder names no data.")
    config = validate(DataConfig, state.config["data"])
    if config.kind == "synthetic":
        raise UserError("Synthetic data are random numbers.")
    data = TrainingData(stored.network, config, stored.usage.vae)
    if data.buckets is not None:
        raise UserError("They come in buckets of several sizes, and the maps need one.")
    is_same = state.data_fingerprint in (IMPORTED, data.fingerprint)
    if not is_same or data.source.num_classes != stored.network.num_classes:
        raise UserError(f"{config.path or config.kind} does not hold the data that the model was trained on.")

    picked = random_stream(0, "report").choice(len(data), min(count, len(data)), replace=False)
    examples = NoisedExamples(data, picked, 0, lambda example, random: {})
    values, labels = [], []
    for first in range(0, count, group):
        batch = collate(
            [examples.held_out_example(number % len(picked)) for number in range(first, first + group)]
        )
        values.append(data.clean_samples({name: part.to(device) for name, part in batch.items()}))
        labels.append(batch["label"])
    origin = f"{count:,} samples of the run's data ({config.path or config.kind})."
    return Samples(torch.cat(values), torch.cat(labels), data.vae, data.class_names, origin)


def _from_model(stored: StoredModel, model: Any, count: int, group: int, reason: str) -> Samples:
    usage, device, conditioning = stored.usage, model.device, stored.network.conditioning()
    origin = f"{count:,} of the model's own samples, as the run's data cannot be used. {reason}"
    vae = None
    try:
        vae = load_vae(usage.vae)[0] if usage.vae else None
    except UserError as error:
        origin += f" The maps are drawn over latents. {str(error).splitlines()[0]}"
    if stored.lacks_vae:
        origin += " The maps are drawn over latents, as the run names no VAE."

    classes = torch.tensor(spread(range(stored.network.num_classes), MAX_CLASSES))
    labels, values = classes[torch.arange(count) % len(classes)], []
    settings = usage.sample if conditioning.has_null else usage.sample.model_copy(update={"guidance": 1})
    maker = ImageMaker(
        model, conditioning, stored.network.sample_shape, vae, usage.objective, settings, device
    )
    with progress_bar("sampling") as bar:
        for first in bar.track(range(0, count, group), description=""):
            condition = {"label": labels[first : first + group].to(device)}
            values.append(maker.samples_for(condition, maker.noises(0, range(first, first + group))))
    return Samples(torch.cat(values), labels, vae, stored.class_names, origin)


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """Evenly spaced, from the first to the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items))).tolist()]
