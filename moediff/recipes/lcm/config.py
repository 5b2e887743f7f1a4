"""The schema of a consistency distillation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from moediff.config.schema import EmaConfig
from moediff.config.section import Section, section_defaults
from moediff.recipes.base_config import FromBaseConfig

TARGET_EMA: dict[str, Any] = {"decay": 0.95, "warmup": False}


class LcmSettings(Section):
    guidance: float = 5.5  # PixArt counts from 0, and calls this 4.5.
    grid_steps: Annotated[int, Field(gt=0, le=100_000)] = 50
    loss: Literal["huber", "l2"] = "huber"
    huber_c: PositiveFloat = 0.001
    null_mask: Literal["caption", "empty"] = "caption"


class DistillationConfig(FromBaseConfig):
    lcm: LcmSettings = LcmSettings()


class LcmConfig(DistillationConfig):
    recipe: Literal["lcm"] = "lcm"
    ema: Annotated[EmaConfig, section_defaults(TARGET_EMA)] = EmaConfig(**TARGET_EMA)

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if not self.ema.enabled:
            raise ValueError(
                "The EMA is the student's target, so ema.enabled must be true. "
                "For a target that equals the student, set ema.decay to 0"
            )
        return self
