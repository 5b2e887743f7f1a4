"""The schema of `recipe: finetune`."""

from typing import Literal, Self

from pydantic import model_validator

from moediff.recipes.config import FromBaseConfig, Probability


class FinetuneConfig(FromBaseConfig):
    recipe: Literal["finetune"] = "finetune"
    """All weights of a base of any family."""
    prompt_dropout: Probability | None = None  # type: ignore[assignment]
    """How often a sample gets the empty caption or the null label.
    Default: a DiT's `model.class_dropout_prob`, else 0.1.
    """

    @model_validator(mode="after")
    def _check_base_dtype(self) -> Self:  # type: ignore[override]
        if self.has_bf16_base:
            raise ValueError("base.dtype is for a frozen base, and finetune trains all of it. Remove it")
        return self
