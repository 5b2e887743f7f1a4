"""From noise to images: for previews, for `moediff sample` and for the pipeline alike."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.config.section import validate
from moediff.data.encoders.vae import Vae, load_vae
from moediff.data.images import samples_to_bytes
from moediff.data.shapes import Shape
from moediff.diffusion.config import ObjectiveConfig, SampleConfig, SamplePrecision
from moediff.diffusion.objective import Condition
from moediff.diffusion.sampling import Steering, numbered_labels, numbered_noises, sample
from moediff.distributed.device import tf32_matmuls
from moediff.families.base.conditioning import Conditioning, Forward
from moediff.families.base.stored import StoredModel, Usage


@dataclass(frozen=True)
class ImageMaker:
    model: Forward
    conditioning: Conditioning
    shape: Shape
    vae: Vae | None
    objective: ObjectiveConfig
    settings: SampleConfig
    device: torch.device
    precision: SamplePrecision = field(default="fp32", kw_only=True)
    classes: Sequence[int] = field(default=(), kw_only=True)  # The labels to cycle through. If empty, all.

    def __post_init__(self) -> None:
        self.settings.require_fit(self.objective, self.shape[0], self.conditioning.has_null)

    @property
    def prompts(self) -> Sequence[Any]:
        return self.conditioning.prompts(self.settings)

    def labels(self, seed: int, numbers: Sequence[int]) -> list[int]:
        """Which of the `prompts` each of these samples shows."""
        if self.classes:
            return [self.classes[number % len(self.classes)] for number in numbers]
        return numbered_labels(seed, numbers, len(self.prompts), self.settings)

    def noises(self, seed: int, numbers: Sequence[int]) -> Iterator[Tensor]:
        return numbered_noises(seed, numbers, self.shape, self.device)

    def numbered_images(self, seed: int, numbers: Sequence[int]) -> np.ndarray:
        prompts = self.prompts
        return self.images(
            [prompts[label] for label in self.labels(seed, numbers)], self.noises(seed, numbers)
        )

    def images(self, prompts: Sequence[Any], noises: Iterator[Tensor]) -> np.ndarray:
        return self.images_for(self.conditioning.encode(prompts, self.shape, self.device), noises)

    def images_for(self, condition: Condition, noises: Iterator[Tensor]) -> np.ndarray:
        """uint8 [N, H, W, C]"""
        return as_images(self.samples_for(condition, noises), self.vae)

    def samples_for(
        self, condition: Condition, noises: Iterator[Tensor], steering: Steering | None = None
    ) -> Tensor:
        """Samples in the model's own space, before the VAE decodes them."""

        def predict(x: Tensor, t: Tensor, condition: Condition) -> Tensor:
            with computing_in(self.precision, self.device):  # The solver and the VAE stay in fp32.
                return self.conditioning.predict(self.model, x, t, condition).sample.float()

        may_guide = self.settings.guidance != 1 or (steering and self.conditioning.has_null)
        null = self.conditioning.null(condition) if may_guide else None
        return sample(predict, noises, condition, null, self.objective, self.settings, steering)


def image_maker_of(stored: StoredModel, model: Forward, device: torch.device) -> ImageMaker:
    """An `ImageMaker` with the stored model's `sample` section."""
    usage, network = stored.usage, stored.network
    vae = load_vae(usage.vae)[0] if usage.vae else None
    conditioning = network.conditioning(usage.text_encoder, stored.constants, vae.downscale if vae else 1)
    shape = network.shape_for(usage.sample.image_size, vae.downscale if vae else 1, "sample.image_size")
    return ImageMaker(model, conditioning, shape, vae, usage.objective, usage.sample, device)


def computing_in(precision: SamplePrecision, device: torch.device) -> AbstractContextManager[Any]:
    if precision == "bf16":
        # The cache would keep a 16-bit copy of every weight until the pass ends.
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    return tf32_matmuls() if precision == "tf32" else nullcontext()  # Previews follow their run's settings.


def as_images(samples: Tensor, vae: Vae | None) -> np.ndarray:
    return samples_to_bytes((vae.decode(samples) if vae else samples).float().cpu().numpy())


def with_overrides(settings: SampleConfig, overrides: dict[str, Any]) -> SampleConfig:
    """`overrides` that are not None replace keys of the `sample` section."""
    given = {key: value for key, value in overrides.items() if value is not None}
    return validate(Usage, {"sample": settings.model_dump() | given}).sample
