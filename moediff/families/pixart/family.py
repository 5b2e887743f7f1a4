"""PixArt-α and PixArt-Σ (Chen et al.): a transformer that reads T5's features of a caption."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import diffusers
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader
from moediff.config.section import Section
from moediff.data.config import TextEncoderConfig
from moediff.errors import UserError
from moediff.families.base.built_in import BuiltInFamily
from moediff.families.base.family import Exporter
from moediff.families.base.stored import StoredModel, Usage
from moediff.families.base.text_conditioning import TextConditioning
from moediff.families.base.text_pipeline import save_text_pipeline, text_pipeline_parts
from moediff.families.pixart.conditioning import MoEPixArtConditioning, PixArtConditioning
from moediff.families.pixart.config import CLASS_NAME, MOE_CLASS_NAME, PixArtModelConfig, has_micro_conditions
from moediff.families.pixart.initial_weights import PixArtInitialWeights
from moediff.families.pixart.upcycling import upcycled
from moediff.moe.config import MoEConfig, read_moe_section

ALPHA_CAPTION_LENGTH = 120
MICRO_CONDITION_SIZE = 128  # PixArtAlphaPipeline supplies them at no other size, and Sigma's never does.


class PixArtFamily(BuiltInFamily):
    title = "PixArt"
    classes = {CLASS_NAME: "diffusers", MOE_CLASS_NAME: "moediff.models.pixart"}  # noqa: RUF012
    condition = "text"
    takes_any_size = True
    default_objective = "ddpm"
    # PixArt's training stages grow the images, and the last one adds micro-conditions.
    changeable_keys = ("input_size", "interpolation_scale", "micro_conditions", "moe")
    output_weight = "proj_out.weight"
    default_caption_tokens = ALPHA_CAPTION_LENGTH

    @classmethod
    def schema(cls) -> type[Section]:
        return PixArtModelConfig

    @classmethod
    def from_settings(cls, settings: PixArtModelConfig) -> Self:
        try:
            return cls(MOE_CLASS_NAME if settings.moe else CLASS_NAME, settings.checked().architecture())
        except ValueError as error:
            raise UserError(f"{error}.") from None

    def model_keys(self) -> dict[str, Any]:
        return PixArtModelConfig.keys_of(self.architecture)

    def with_settings(self, settings: PixArtModelConfig) -> Self:
        if self.moe and not settings.moe:
            raise UserError("The stored model has experts, and cannot become dense. Leave out model.moe.")
        if (moe := settings.moe) and not self.moe and moe.exact_upcycling is None:
            exact = read_moe_section(moe.model_dump(exclude_unset=True) | {"exact_upcycling": True})
            settings = settings.model_copy(update={"moe": exact})
        new = self.from_settings(settings)
        return type(self)(new.class_name, self.architecture | new.architecture)

    def spelt_out(self, settings: PixArtModelConfig) -> PixArtModelConfig:
        return settings.model_copy(update={"moe": self.moe})

    @cached_property
    def moe(self) -> MoEConfig | None:
        return read_moe_section(self.architecture.get("moe")) if self.class_name == MOE_CLASS_NAME else None

    @property
    def own_classes(self) -> list[str]:
        return self.moe.own_classes if self.moe else []

    @property
    def uses_moediff_pipeline(self) -> bool:  # type: ignore[override]
        """diffusers' pipelines could not say which samples go to the unconditional expert."""
        return self.moe is not None

    def describe(self) -> str:
        if not self.moe:
            return super().describe()
        experts = f"{self.moe.router} with {self.moe.num_experts} routed experts"
        return f"PixArt, {experts}, depth {self.architecture['num_layers']}, width {self.hidden_size}"

    @property
    def hidden_size(self) -> int:
        return self.architecture["num_attention_heads"] * self.architecture["attention_head_dim"]

    def blocks(self, model: Any) -> list[nn.Module]:
        """diffusers' `_no_split_modules` would count the patch embedding too."""
        return list(model.transformer_blocks)

    def initial_weights(self, seed: int) -> PixArtInitialWeights:
        return PixArtInitialWeights(self.build(), seed)

    def warm_start(self, stored: StoredModel, seed: int, class_names: Sequence[str] | None) -> RangeReader:
        changed = sorted(name for name in stored.shapes.keys() ^ self.shapes.keys() if ".ff." in name)
        if stored.network.moe and changed:
            raise UserError(
                f"init_from {stored.origin} has other MoE layers than this model: only one of them has "
                f"{changed[0]}.\nLeave out model.moe, or upcycle a dense model."
            )
        read = super().warm_start(stored, seed, class_names)
        is_upcycled = self.moe and not stored.network.moe
        return upcycled(stored, self, self.initial_weights(seed), read) if is_upcycled else read

    def conditioning(
        self,
        text_encoder: TextEncoderConfig | None = None,
        constants: Mapping[str, Tensor] | None = None,
        downscale: int = 8,
    ) -> TextConditioning:
        kind = MoEPixArtConditioning if self.moe else PixArtConditioning
        return kind(self.architecture, text_encoder, constants, downscale)

    def exporters(self) -> Mapping[str, Exporter]:
        return {} if self.moe else {"pipeline": _write_pipeline}

    def pipeline_call(self, usage: Usage) -> dict[str, object]:
        length = (usage.text_encoder and usage.text_encoder.max_length) or ALPHA_CAPTION_LENGTH
        return super().pipeline_call(usage) | {"max_sequence_length": length, "use_resolution_binning": False}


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
