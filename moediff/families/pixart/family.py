"""PixArt-α and PixArt-Σ (Chen et al.): a transformer that reads T5's features of a caption."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import diffusers
from torch import Tensor

from moediff.checkpoint.reader import RangeReader
from moediff.config.section import Section
from moediff.data.config import TextEncoderConfig
from moediff.data.encoders.encodings import T5
from moediff.diffusion.objective import Condition
from moediff.errors import UserError
from moediff.families.base.built_in import BuiltInFamily
from moediff.families.base.family import Exporter
from moediff.families.base.stored import StoredModel, Usage
from moediff.families.base.text_conditioning import TextConditioning
from moediff.families.base.text_pipeline import save_text_pipeline, text_pipeline_parts
from moediff.families.pixart.config import CLASS_NAME, PixArtModelConfig, has_micro_conditions
from moediff.families.pixart.initial_weights import PixArtInitialWeights

ALPHA_CAPTION_LENGTH = 120
MICRO_CONDITION_SIZE = 128  # PixArtAlphaPipeline supplies them at no other size, and Sigma's never does.


class PixArtFamily(BuiltInFamily):
    title = "PixArt"
    classes = {CLASS_NAME: "diffusers"}  # noqa: RUF012
    condition = "text"
    takes_any_size = True
    default_objective = "ddpm"
    # PixArt's training stages grow the images, and the last one adds micro-conditions.
    changeable_keys = ("input_size", "interpolation_scale", "micro_conditions")
    output_weight = "proj_out.weight"
    default_caption_tokens = ALPHA_CAPTION_LENGTH

    @classmethod
    def schema(cls) -> type[Section]:
        return PixArtModelConfig

    @classmethod
    def from_settings(cls, settings: PixArtModelConfig) -> Self:
        try:
            return cls(CLASS_NAME, settings.checked().architecture())
        except ValueError as error:
            raise UserError(f"{error}.") from None

    def model_keys(self) -> dict[str, Any]:
        return PixArtModelConfig.keys_of(self.architecture)

    def with_settings(self, settings: PixArtModelConfig) -> Self:
        return self.with_arguments(**self.from_settings(settings).architecture)

    @property
    def hidden_size(self) -> int:
        return self.architecture["num_attention_heads"] * self.architecture["attention_head_dim"]

    def initial_weights(self, seed: int) -> RangeReader:
        return PixArtInitialWeights(self.build(), seed)

    def conditioning(
        self,
        text_encoder: TextEncoderConfig | None = None,
        constants: Mapping[str, Tensor] | None = None,
        downscale: int = 8,
    ) -> TextConditioning:
        return PixArtConditioning(self.architecture, text_encoder, constants, downscale)

    def exporters(self) -> Mapping[str, Exporter]:
        return {"pipeline": _write_pipeline}

    def pipeline_call(self, usage: Usage) -> dict[str, object]:
        length = (usage.text_encoder and usage.text_encoder.max_length) or ALPHA_CAPTION_LENGTH
        return super().pipeline_call(usage) | {"max_sequence_length": length, "use_resolution_binning": False}


class PixArtConditioning(TextConditioning):
    encoding, names = T5, ("caption", "mask")

    def caption_width(self) -> int:
        return self.architecture["caption_channels"] or self.architecture["cross_attention_dim"]

    def tidy(self, prompt: str) -> str:
        return prompt.lower().strip()

    def sizes(self, original: Tensor, ratio: Tensor, size: Sequence[int]) -> Condition:
        return (
            {"resolution": original, "aspect_ratio": ratio} if has_micro_conditions(self.architecture) else {}
        )

    def arguments(self, condition: Condition) -> dict[str, Any]:
        sizes = {name: condition.get(name) for name in ("resolution", "aspect_ratio")}
        return {"encoder_attention_mask": condition["mask"], "added_cond_kwargs": sizes}


def _write_pipeline(stored: StoredModel, folder: Path) -> None:
    architecture = stored.network.architecture
    takes_sizes = has_micro_conditions(architecture)
    misfits = []
    if takes_sizes and architecture["sample_size"] != MICRO_CONDITION_SIZE:
        misfits.append(f"it has micro-conditions at another input size than {MICRO_CONDITION_SIZE}")
    encoder, parts = text_pipeline_parts(stored, misfits)
    is_alpha = takes_sizes or encoder.length <= ALPHA_CAPTION_LENGTH
    pipeline_class = diffusers.PixArtAlphaPipeline if is_alpha else diffusers.PixArtSigmaPipeline
    pipeline = pipeline_class(transformer=stored.stand_in(), **parts)
    save_text_pipeline(pipeline, stored, folder)
