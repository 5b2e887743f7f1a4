"""The clean samples on which routing is measured: the run's data, or else samples from its model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.checkpoint.manifest import IMPORTED, RunState
from moediff.config.section import validate
from moediff.console import progress_bar
from moediff.data.config import DataConfig, TextEncoderConfig
from moediff.data.encoders.vae import Vae, load_vae
from moediff.data.stream import collate
from moediff.diffusion.objective import Condition
from moediff.errors import UserError, explain_os_errors
from moediff.families.base.conditioning import Conditioning
from moediff.families.base.stored import StoredModel
from moediff.inference.generation import ImageMaker, as_images
from moediff.recipes.training_data.captions import TextSettings
from moediff.recipes.training_data.data import TrainingData
from moediff.recipes.training_data.examples import NoisedExamples
from moediff.recipes.training_data.saved_captions import Saved
from moediff.seeding import random_stream

MAX_CLASSES = 20


@dataclass(frozen=True)
class Samples:
    """For a model that reads text, each distinct caption counts as a class."""

    values: Tensor  # [N, C, H, W], as the model sees them.
    condition: Condition  # On the CPU, since captions' features are large.
    conditioning: Conditioning
    labels: np.ndarray  # [N]
    class_names: Sequence[str]
    vae: Vae | None
    origin: str  # For the page.

    def images(self, indices: Sequence[int]) -> np.ndarray:
        """uint8 [N, H, W, 3]. Latents without a VAE show their first channels."""
        pixels = as_images(self.values[list(indices)], self.vae)
        return pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1].repeat(3, axis=-1)

    def drop_conditions(self, dropped: np.ndarray) -> None:
        """Give the null condition to the samples of this mask."""
        if dropped.any():
            rows = torch.from_numpy(dropped)
            null = self.conditioning.null({name: values[rows] for name, values in self.condition.items()})
            for name, values in self.condition.items():
                values[rows] = null[name]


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
    encoder = stored.usage.text_encoder or TextEncoderConfig()
    text = TextSettings(encoder, inherited=Saved(stored.constants, encoder))
    data = TrainingData(stored.network, config, stored.usage.vae, text)
    is_same = state.data_fingerprint in (IMPORTED, data.fingerprint)
    if not is_same or stored.network.num_classes not in (0, data.source.num_classes):
        raise UserError(f"{config.path or config.kind} does not hold the data that the model was trained on.")

    picked = _picked(data, count)
    examples = NoisedExamples(data, picked, 0, lambda example, random: {}, group)
    values, conditions = [], []
    for first in range(0, count, group):
        batch = collate(
            [examples.held_out_example(number % len(picked)) for number in range(first, first + group)]
        )
        batch = {name: part.to(device) for name, part in batch.items()}
        values.append(data.clean_samples(batch))
        conditions.append(_on_cpu(data.condition(batch)))
    condition = _joined(conditions)
    if data.captions:
        captions, labels = np.unique([data.caption(index) for index in picked], return_inverse=True)
        names, labels = captions.tolist(), np.resize(labels, count)
    else:
        names, labels = _names(data.class_names, range(data.source.num_classes)), condition["label"].numpy()
    origin = f"{count:,} samples of the run's data ({config.path or config.kind})."
    return Samples(torch.cat(values), condition, data.conditioning, labels.copy(), names, data.vae, origin)


def _picked(data: TrainingData, count: int) -> np.ndarray:
    """Samples of one shape: with buckets, those of the largest."""
    random = random_stream(0, "report")
    if data.buckets is None:
        return random.choice(len(data), min(count, len(data)), replace=False)
    return random.permutation(np.flatnonzero(data.buckets == np.bincount(data.buckets).argmax()))[:count]


def _from_model(stored: StoredModel, model: Any, count: int, group: int, reason: str) -> Samples:
    usage, device = stored.usage, model.device
    origin = f"{count:,} of the model's own samples, as the run's data cannot be used. {reason}"
    vae = None
    try:
        vae = load_vae(usage.vae)[0] if usage.vae else None
    except UserError as error:
        origin += f" The maps are drawn over latents. {str(error).splitlines()[0]}"
    if stored.lacks_vae:
        origin += " The maps are drawn over latents, as the run names no VAE."

    conditioning = stored.network.conditioning(
        usage.text_encoder, stored.constants, vae.downscale if vae else 1
    )
    try:
        prompts = conditioning.prompts(usage.sample)
    except UserError:
        raise UserError(f"{reason} The model has no sample.prompts to generate samples from.") from None
    labels = np.resize(spread(range(len(prompts)), MAX_CLASSES), count)
    settings = usage.sample if conditioning.has_null else usage.sample.model_copy(update={"guidance": 1})
    shape = stored.network.shape_for(
        usage.sample.image_size, vae.downscale if vae else 1, "sample.image_size"
    )
    maker = ImageMaker(model, conditioning, shape, vae, usage.objective, settings, device)
    values, conditions = [], []
    with progress_bar("sampling") as bar:
        for first in bar.track(range(0, count, group), description=""):
            asked = [prompts[label] for label in labels[first : first + group]]
            condition = conditioning.encode(asked, shape, device)
            values.append(maker.samples_for(condition, maker.noises(0, range(first, first + group))))
            conditions.append(_on_cpu(condition))
    names = _names(stored.class_names, prompts)
    return Samples(torch.cat(values), _joined(conditions), conditioning, labels, names, vae, origin)


def _names(class_names: Sequence[str] | None, prompts: Iterable[object]) -> Sequence[str]:
    return class_names or list(map(str, prompts))


def _on_cpu(condition: Condition) -> Condition:
    return {name: values.cpu() for name, values in condition.items()}


def _joined(conditions: Sequence[Condition]) -> Condition:
    return {name: torch.cat([each[name] for each in conditions]) for name in conditions[0]}


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """Evenly spaced, from the first to the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items))).tolist()]
