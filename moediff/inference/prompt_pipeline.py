"""The export of a text-to-image model that none of diffusers' own pipelines can run, and its pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import diffusers
import torch
from diffusers.models.modeling_utils import ModelMixin
from diffusers.pipelines.pipeline_utils import ImagePipelineOutput

from moediff.checkpoint.pretrained import INDEX_FILE
from moediff.checkpoint.reader import reader_of
from moediff.convert.export_notes import PROMPT_PIPELINE, write_notes
from moediff.data.encoders.vae import load_vae
from moediff.errors import UserError, either
from moediff.families.base.stored import StoredModel
from moediff.families.base.text_conditioning import TextConditioning
from moediff.files import write_json
from moediff.inference.callbacks import StepCallback
from moediff.inference.generation import Denoiser, ImageMaker, image_maker_of, with_overrides
from moediff.inference.pipeline_base import PipelineBase, Size

LOADING_OPTIONS = ("dtype", "torch_dtype", "token", "cache_dir", "local_files_only", "low_cpu_mem_usage")


class MoEDiffPromptPipeline(PipelineBase):
    """What `MoEDiffPipeline.from_pretrained` returns for a model that reads text.

    As in `moediff sample`, the text encoder is loaded only for a prompt that the export has not stored.
    """

    vae: ModelMixin | None
    _callback_tensor_inputs = ["latents", "prompt_embeds"]  # noqa: RUF012

    def __init__(self, transformer: ModelMixin, vae: ModelMixin | None = None) -> None:
        """Only `of` makes a pipeline that can sample."""
        super().__init__()
        self.register_modules(transformer=transformer, vae=vae)

    @classmethod
    def of(cls, stored: StoredModel, **options: Any) -> "MoEDiffPromptPipeline":
        if unknown := sorted(options.keys() - {*LOADING_OPTIONS, "revision"}):
            raise UserError(
                f"This pipeline does not take {unknown[0]}. Leave it out, or use {either(LOADING_OPTIONS)}."
            )
        dtype = options.get("dtype") or options.get("torch_dtype") or torch.float32
        model: Any = torch.nn.Module.to(stored.load(), dtype)  # diffusers' own `to` warns of any cast.
        maker = image_maker_of(stored, model, torch.device("cpu"))
        pipeline = cls(model, maker.vae.module if maker.vae else None)
        pipeline._stored, pipeline._maker = stored, maker
        return pipeline

    def save_pretrained(self, save_directory: Any) -> None:
        """Write an export with the transformer's present weights."""
        state = {name: values.float().cpu() for name, values in self.transformer.state_dict().items()}
        write_prompt_pipeline(replace(self._stored, read=reader_of(state)), Path(save_directory))

    def __call__(
        self,
        prompt: Sequence[str] | str,
        *,
        negative_prompt: Sequence[str] | str | None = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_interval: tuple[float, float] | None = None,
        guide: "MoEDiffPromptPipeline | None" = None,
        solver: str | None = None,
        seed: int | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> ImagePipelineOutput | tuple[Any]:
        """Generate one image for each prompt. The other arguments are as in `MoEDiffPipeline`.

        Guidance leads away from the `negative_prompt`, or without one from the null caption. Only the latter
        goes to an unconditional expert. A callback may replace `latents` and `prompt_embeds`.
        """
        prompts = _texts("prompt", prompt, 1)
        if negative_prompt and guide is not None:
            raise UserError("Guidance leads away from a negative_prompt or from a guide. Give only one.")
        maker = self._maker_for_call(
            (height, width), num_inference_steps, guidance_scale, guidance_interval, guide, solver
        )
        if negative_prompt:
            negatives = _texts("negative_prompt", negative_prompt, len(prompts))
            if len(negatives) != len(prompts):
                raise UserError(f"Give one negative_prompt, or one for each of the {len(prompts)} prompts.")
            maker = replace(maker, negative=maker.conditioning.encode(negatives, maker.shape, maker.device))
        callback = callback_on_step_end, callback_on_step_end_tensor_inputs
        return self._generate(maker, prompts, seed, generator, output_type, return_dict, *callback)

    def _own_maker(self, size: Size, overrides: dict[str, Any], guide: Denoiser | None) -> ImageMaker:
        settings, device = with_overrides(self._maker.settings, overrides), self._execution_device
        maker = replace(self._maker, model=self._denoise, settings=settings, device=device, guide=guide)
        return maker.at_size(*size, self._stored.network.patch_size)

    def _denoise(self, x: torch.Tensor, **inputs: Any) -> Any:
        """The solver's values and the captions' features stay in fp32, whatever the weights' dtype."""
        dtype = self.transformer.dtype
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
            return self.transformer(x, **inputs)


def _texts(name: str, given: Sequence[str] | str, repeats: int) -> list[str]:
    texts = [given] * repeats if isinstance(given, str) else given
    if not (isinstance(texts, Sequence) and texts and all(isinstance(text, str) for text in texts)):
        raise UserError(f"{name} should be a text or a list of texts, but is {given!r}.")
    return list(texts)


def write_prompt_pipeline(stored: StoredModel, folder: Path) -> None:
    """The folder of a diffusers pipeline, with whichever of a VAE and a text encoder the model names."""
    usage, parts = stored.usage, {}
    if usage.vae:
        parts["vae"] = load_vae(usage.vae)[0].module_for_export()
    if usage.text_encoder and usage.text_encoder.path:
        conditioning = stored.network.conditioning(usage.text_encoder, stored.constants)
        encoder = cast(TextConditioning, conditioning).encoder(torch.device("cpu"))
        (parts["tokenizer"],), (parts["text_encoder"],) = encoder.tokenizers, encoder.modules
    stored.save(folder / "transformer")
    index = {
        "_class_name": PROMPT_PIPELINE,
        "_diffusers_version": diffusers.__version__,
        "transformer": ["moediff", stored.network.class_name],
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
        index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]
    write_json(folder / INDEX_FILE, index)
    write_notes(stored, folder)
