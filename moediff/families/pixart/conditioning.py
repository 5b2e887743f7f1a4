"""How a PixArt is conditioned on a caption, and on the image's size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moediff.data.encoders.encodings import T5
from moediff.data.shapes import Shape
from moediff.diffusion.objective import Condition
from moediff.families.base.text_conditioning import TextConditioning
from moediff.families.pixart.config import has_micro_conditions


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


class MoEPixArtConditioning(PixArtConditioning):
    """Its conditions also hold `is_null` [B], which sends a sample to the unconditional expert."""

    def null_flags(self, features: Condition, dropped: Tensor | None = None) -> Condition:
        # An empty caption has only T5's end token. Stored features come with their mask, but without text.
        is_empty = features["mask"].sum(1) == 1
        return {"is_null": is_empty if dropped is None else is_empty | dropped}

    def encode(self, prompts: Sequence[str], shape: Shape, device: torch.device) -> Condition:
        condition = super().encode(prompts, shape, device)
        return condition | self.null_flags(condition)

    def null(self, condition: Condition) -> Condition:
        mask = condition["mask"]
        return super().null(condition) | {"is_null": mask.new_ones(len(mask), dtype=torch.bool)}

    def placeholder(self, caption_tokens: int, device: torch.device) -> Condition:
        condition = super().placeholder(caption_tokens, device)
        return condition | self.null_flags(condition)

    def arguments(self, condition: Condition) -> dict[str, Any]:
        return super().arguments(condition) | {"is_null": condition["is_null"]}
