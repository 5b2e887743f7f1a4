"""From noise to images: for previews, for `moediff sample` and for the pipeline alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from moediff.config.limits import MAX_TOKENS
from moediff.config.section import validate
from moediff.data.encoders.vae import Vae, load_vae
from moediff.data.images import samples_to_bytes
from moediff.data.shapes import Shape, spell_shape
from moediff.diffusion.config import ObjectiveConfig, SampleConfig, SamplePrecision
from moediff.diffusion.objective import Condition
from moediff.diffusion.sampling import Steering, numbered_labels, numbered_noises, sample
from moediff.distributed.device import tf32_matmuls
from moediff.errors import UserError, either
from moediff.families.base.conditioning import Conditioning, Forward, Prediction
from moediff.families.base.stored import StoredModel, Usage

Denoiser = Callable[[Tensor, Tensor, Condition], Prediction]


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
    negative: Condition | None = field(default=None, kw_only=True)  # For guidance, in place of the null one.
    guide: Denoiser | None = field(default=None, kw_only=True)  # For autoguidance.

    def __post_init__(self) -> None:
        self.settings.require_fit(
            self.objective, self.shape[0], self.conditioning.has_null or bool(self.guide)
        )

    def denoise(self, x: Tensor, t: Tensor, condition: Condition) -> Prediction:
        return self.conditioning.predict(self.model, x, t, condition)

    @property
    def prompts(self) -> Sequence[Any]:
        return self.conditioning.prompts(self.settings)

    def at_size(self, height: int | None, width: int | None, patch_size: int | None) -> Self:
        """For images of this many pixels. A side that is None stays as it is.

        `patch_size` is None for a network that takes only its own size.
        """
        downscale = self.vae.downscale if self.vae else 1
        channels, own = self.shape[0], (self.shape[1] * downscale, self.shape[2] * downscale)
        size = own[0] if height is None else height, own[1] if width is None else width
        if size == own:
            return self
        if patch_size is None:
            raise UserError(
                f"This model makes only images of {spell_shape(own)} pixels. Leave out the height and width."
            )
        stride = patch_size * downscale
        for name, side in zip(("height", "width"), size, strict=True):
            if not isinstance(side, Integral) or side < 1:
                raise UserError(f"The {name} should be a positive whole number of pixels, not {side!r}.")
            if side % stride:
                below = side // stride * stride
                raise UserError(
                    f"The {name} must be a multiple of {stride} pixels for this model, and {side} is not. "
                    f"Use {either(filter(None, (below, below + stride)))}."
                )
        if (tokens := size[0] * size[1] // stride**2) > MAX_TOKENS:
            raise UserError(
                f"An image of {spell_shape(size)} pixels has {tokens:,} tokens, and the limit is "
                f"{MAX_TOKENS:,}. Ask for a smaller one."
            )
        return replace(self, shape=(channels, int(size[0]) // downscale, int(size[1]) // downscale))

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

        def output(denoise: Denoiser, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
            with computing_in(self.precision, self.device):  # The solver and the VAE stay in fp32.
                return denoise(x, t, condition).sample.float()

        may_guide = self.settings.guidance != 1 or (steering and self.conditioning.has_null)
        null = (self.negative or self.conditioning.null(condition)) if may_guide and not self.guide else None
        model, guide = partial(output, self.denoise), partial(output, self.guide) if self.guide else None
        return sample(model, noises, condition, null, self.objective, self.settings, steering, guide)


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
