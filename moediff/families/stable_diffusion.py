"""Stable Diffusion (Rombach et al.) and SDXL (Podell et al.): UNets that read captions through CLIP."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
from torch import Tensor

from moediff.checkpoint.reader import RangeReader
from moediff.data.config import TextEncoderConfig
from moediff.data.encoders.encodings import CLIP, TWO_CLIPS, Encoding
from moediff.diffusion.objective import Condition
from moediff.errors import UserError
from moediff.families.base.built_in import BuiltInFamily
from moediff.families.base.family import Exporter
from moediff.families.base.stored import StoredModel
from moediff.families.base.text_conditioning import TextConditioning
from moediff.families.base.text_pipeline import save_text_pipeline, text_pipeline_parts

NEEDS_WEIGHTS = "Stable Diffusion cannot be trained from scratch here. Set init_from to a pipeline."


class StableDiffusionFamily(BuiltInFamily):
    """It has no keys in `model`: the architecture always comes from a stored pipeline."""

    title = "Stable Diffusion UNet"
    classes = {"UNet2DConditionModel": "diffusers"}  # noqa: RUF012
    condition = "text"
    takes_any_size = True
    default_objective = "ddpm"
    output_weight = "conv_out.weight"
    takes_controlnet = True
    component = "unet"
    default_caption_tokens = 77

    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        raise UserError(NEEDS_WEIGHTS)

    def model_keys(self) -> dict[str, Any]:
        return {}

    def with_settings(self, settings: Any) -> Self:
        return self

    def initial_weights(self, seed: int) -> RangeReader:
        raise UserError(NEEDS_WEIGHTS)

    def conditioning(
        self,
        text_encoder: TextEncoderConfig | None = None,
        constants: Mapping[str, Tensor] | None = None,
        downscale: int = 8,
    ) -> TextConditioning:
        kind = SdxlConditioning if is_sdxl(self.architecture) else StableDiffusionConditioning
        return kind(self.architecture, text_encoder, constants, downscale)

    def exporters(self) -> Mapping[str, Exporter]:
        return {"pipeline": _write_pipeline}


class StableDiffusionConditioning(TextConditioning):
    encoding: Encoding = CLIP
    names: tuple[str, ...] = ("caption",)

    def caption_width(self) -> int:
        return self.architecture["cross_attention_dim"]

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return {}


class SdxlConditioning(StableDiffusionConditioning):
    encoding, names = TWO_CLIPS, ("caption", "pooled")

    def sizes(self, original: Tensor, ratio: Tensor, size: Sequence[int]) -> Condition:
        """Every image is presented as an uncropped one of its present size."""
        return {"time_ids": original.new_tensor([*size, 0, 0, *size]).expand(len(original), 6)}

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return {"added_cond_kwargs": {"text_embeds": condition["pooled"], "time_ids": condition["time_ids"]}}

    def placeholder(self, caption_tokens: int, device: torch.device) -> Condition:
        condition, given = super().placeholder(caption_tokens, device), self.architecture
        times = condition["time_ids"].shape[1] * given["addition_time_embed_dim"]
        width = given["projection_class_embeddings_input_dim"] - times
        return condition | {"pooled": torch.zeros(1, width, device=device)}


def is_sdxl(architecture: Mapping[str, Any]) -> bool:
    return architecture.get("addition_embed_type") == "text_time"


def _write_pipeline(stored: StoredModel, folder: Path) -> None:
    is_xl = is_sdxl(stored.network.architecture)
    # These pipelines insist on a `steps_offset` of 1.
    encoder, parts = text_pipeline_parts(stored, [], applies_latent_statistics=is_xl, steps_offset=1)
    if is_xl:
        zeros = encoder.pipeline_settings.get("force_zeros_for_empty_prompt", True)
        pipeline = diffusers.StableDiffusionXLPipeline(
            unet=stored.stand_in(), force_zeros_for_empty_prompt=zeros, **parts
        )
    else:
        no_checker = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        pipeline = diffusers.StableDiffusionPipeline(unet=stored.stand_in(), **parts, **no_checker)
    save_text_pipeline(pipeline, stored, folder)
