"""What our pipelines for classes and for prompts share: settings, noise, callbacks and the output's form."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline, ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor

from moediff.errors import UserError, either
from moediff.inference.autoguidance import DEFAULT_SCALE, Candidate, require_guide_fit, weights_fingerprint
from moediff.inference.callbacks import StepCallback, samples_with_callback
from moediff.inference.generation import Denoiser, ImageMaker, as_images

OUTPUT_TYPES = ("pil", "np", "pt", "latent")
Size = tuple[int | None, int | None]  # The height and width in pixels. None is the model's own.


class PipelineBase(DiffusionPipeline):
    transformer: Any
    model_cpu_offload_seq = "transformer->vae"
    _optional_components = ["vae"]  # noqa: RUF012
    # These describe the call in progress, under the names that diffusers' callbacks read and set.
    _guidance_scale, _num_timesteps, _interrupt = 1.0, 0, False

    @property
    def guidance_scale(self) -> float:
        return self._guidance_scale

    @property
    def num_timesteps(self) -> int:
        return self._num_timesteps

    @property
    def interrupt(self) -> bool:
        return self._interrupt

    def _own_maker(self, size: Size, overrides: dict[str, Any], guide: Denoiser | None) -> ImageMaker:
        """`overrides` replace the sampling settings that the pipeline stores."""
        raise NotImplementedError

    def _class_names(self) -> list[str]:
        return []

    def _maker_for_call(
        self,
        size: Size,
        steps: int | None,
        guidance: float | None,
        interval: tuple[float, float] | None,
        guide: "PipelineBase | None",
        solver: str | None,
    ) -> ImageMaker:
        overrides = {"steps": steps, "guidance": guidance, "guidance_interval": interval, "solver": solver}
        maker = (
            self._own_maker(size, overrides, None) if guide is None else self._guided(size, overrides, guide)
        )
        if maker.settings.guidance == 1 and (interval is not None or guide is not None):
            idle = "guidance_interval" if guide is None else "guide"
            raise UserError(f"The guidance_scale is 1, so the {idle} would have no effect. Give another.")
        return maker

    def _guided(self, size: Size, overrides: dict[str, Any], guide: "PipelineBase") -> ImageMaker:
        if not isinstance(guide, PipelineBase):
            raise UserError(
                f"guide should be a pipeline, but is a {type(guide).__name__}. Export the weaker model, and "
                "open it with MoEDiffPipeline.from_pretrained."
            )
        device, dtype = self._execution_device, self.transformer.dtype
        if (guide._execution_device, guide.transformer.dtype) != (device, dtype):
            raise UserError(
                f"The guide needs the pipeline's device and dtype. Call guide.to('{device}', {dtype})."
            )
        if overrides["guidance"] is None:
            overrides = overrides | {"guidance": DEFAULT_SCALE}
        weaker = guide._own_maker(size, {"steps": overrides["steps"]}, None)
        maker = self._own_maker(size, overrides, weaker.denoise)
        require_guide_fit(self._candidate(maker), guide._candidate(weaker), "The guide")
        return maker

    def _candidate(self, maker: ImageMaker) -> Candidate:
        return Candidate(maker, self._class_names(), weights_fingerprint(self.transformer))

    def _generate(
        self,
        maker: ImageMaker,
        prompts: Sequence[Any],
        seed: int | None,
        generator: torch.Generator | list[torch.Generator] | None,
        output_type: str,
        return_dict: bool,
        callback: StepCallback | None,
        callback_inputs: Sequence[str],
    ) -> ImagePipelineOutput | tuple[Any]:
        """One image for each of the `prompts`, which are labels or texts."""
        if output_type not in OUTPUT_TYPES:
            raise UserError(f"output_type should be {either(map(repr, OUTPUT_TYPES))}, not {output_type!r}.")
        if seed is not None and generator is not None:
            raise UserError("Give a seed or a generator, not both.")

        def noises() -> Iterator[Tensor]:
            shape = len(prompts), *maker.shape
            while True:
                yield randn_tensor(shape, generator=generator, device=maker.device, dtype=torch.float32)

        self._guidance_scale, self._num_timesteps = maker.settings.guidance, maker.settings.steps
        self._interrupt = False
        condition = maker.conditioning.encode(prompts, maker.shape, maker.device)
        drawn = noises() if seed is None else maker.noises(seed, range(len(prompts)))
        if callback is None:
            samples = maker.samples_for(condition, drawn)
        else:
            samples = samples_with_callback(self, maker, condition, drawn, callback, callback_inputs)
        images = (
            samples if output_type == "latent" else _converted(as_images(samples, maker.vae), output_type)
        )
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images=images) if return_dict else (images,)


def _converted(pixels: np.ndarray, output_type: str) -> Any:
    if output_type == "pil":
        return list(map(_to_image, pixels))
    floats = pixels.astype(np.float32) / 255
    return floats if output_type == "np" else torch.from_numpy(floats).permute(0, 3, 1, 2)


def _to_image(pixels: np.ndarray) -> Image.Image:
    if pixels.shape[2] not in (1, 3):
        raise UserError(f"Samples of {pixels.shape[2]} channels are not images. Use output_type='np'.")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
