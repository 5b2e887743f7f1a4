"""The schema of `recipe: finetune`."""

from typing import Literal

from moediff.recipes.config import FromBaseConfig, Probability


class FinetuneConfig(FromBaseConfig):
    recipe: Literal["finetune"] = "finetune"
    """All weights of a base of any family."""
    prompt_dropout: Probability | None = None  # type: ignore[assignment]
    """How often a sample gets the empty caption or the null label.
    Default: a DiT's `model.class_dropout_prob`, else 0.1.
    """
