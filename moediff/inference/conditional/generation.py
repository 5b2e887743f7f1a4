"""Generating images with conditional adapters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.adapters.conditional.encoders import Encoder
from moediff.data.images import samples_to_bytes
from moediff.data.shapes import Shape
from moediff.diffusion.config import SampleConfig
from moediff.diffusion.objective import Condition
from moediff.families.base.conditioning import Forward, Prediction
from moediff.inference.conditional.adapter_setup import ConditionedModel
from moediff.inference.generation import ImageMaker

PREFIX = "adapter/"


def conditioned_images(
    maker: ImageMaker,
    conditioned: ConditionedModel,
    condition: Condition,
    features: Mapping[str, Tensor],
    noises: Iterator[Tensor],
    withheld_steps: int = 0,
) -> np.ndarray:
    """Returns uint8 [N, H, W, C]. `maker` and `condition` are those of the base model."""
    conditioning = _AdapterConditioning(maker, conditioned, withheld_steps)
    joined = condition | {PREFIX + name: values for name, values in features.items()}
    return replace(maker, conditioning=conditioning).images_for(joined, noises)


class _AdapterConditioning:
    """Adds the adapters' features to the base's conditioning.

    It counts steps, so it serves one solver run.
    """

    def __init__(self, maker: ImageMaker, conditioned: ConditionedModel, withheld_steps: int) -> None:
        self.base, self.conditioned, self.has_null = (
            maker.conditioning,
            conditioned,
            maker.conditioning.has_null,
        )
        self.image_shape = maker.vae.image_shape(maker.shape) if maker.vae else maker.shape
        self.withheld_steps, self.times = withheld_steps, set[float]()

    def prompts(self, settings: SampleConfig) -> Sequence[Any]:
        return self.base.prompts(settings)

    def encode(self, prompts: Sequence[Any], shape: Shape, device: torch.device) -> Condition:
        return self.base.encode(prompts, shape, device)

    def null(self, condition: Condition) -> Condition:
        """An adapter with `cfg` gets a grey image here, as it did when its image was dropped in training."""
        own, features = _split(condition)
        null, setup = dict(self.base.null(own)), self.conditioned.setup
        for name, values in features.items():
            if name in setup.adapters and setup.adapters[name].cfg:
                grey = values.new_zeros(1, *self.image_shape)
                values = self.conditioned.encode(name, grey).expand_as(values)
            null[PREFIX + name] = values
        return null

    def predict(self, model: Forward, x: Tensor, t: Tensor, condition: Condition) -> Prediction:
        own, features = _split(condition)
        if self.withheld_steps:
            # Guidance and Heun's solver call the model twice at the same timestep.
            self.times.add(float(t[0]))
            if len(self.times) <= self.withheld_steps:
                own = self.base.null(own)
        return self.base.predict(self.conditioned.given(features), x, t, own)


def _split(condition: Condition) -> tuple[Condition, dict[str, Tensor]]:
    own = {key: values for key, values in condition.items() if not key.startswith(PREFIX)}
    return own, {key.removeprefix(PREFIX): values for key, values in condition.items() if key not in own}


def as_bytes(images: Tensor, encoder: Encoder | None = None) -> np.ndarray:
    """Images in [-1, 1], or the maps of `encoder`, as uint8 [N, H, W, C]."""
    lowest = encoder.lowest if encoder else -1
    return samples_to_bytes(((images - lowest) / (1 - lowest) * 2 - 1).float().cpu().numpy())
