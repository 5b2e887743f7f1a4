"""The schema of a consistency distillation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from moediff.config.schema import EmaConfig
from moediff.config.section import Section, section_defaults
from moediff.recipes.config import FromBaseConfig

TARGET_EMA: dict[str, Any] = {"decay": 0.95, "warmup": False}


class LcmSettings(Section):
    guidance: float = 5.5
    """The teacher's guidance, which ends up in the student's weights. 1 is none; PixArt counts from 0."""
    grid_steps: Annotated[int, Field(gt=0, le=100_000)] = 50
    """Intervals between noise and data. For DDPM it must divide the number of timesteps."""
    loss: Literal["huber", "l2"] = "huber"
    """√(d² + c²) − c, or d² with `l2`, where d is the student's guess less the target's."""
    huber_c: PositiveFloat = 0.001
    """The c of `huber`."""
    null_mask: Literal["caption", "empty"] = "caption"
    """A PixArt teacher reads the null caption through the real caption's mask, as published, or through the
    empty prompt's own, as sampling does.
    """


class DistillationConfig(FromBaseConfig):
    lcm: LcmSettings = LcmSettings()


class LcmConfig(DistillationConfig):
    recipe: Literal["lcm"] = "lcm"
    """A student that samples in a few steps."""
    ema: Annotated[EmaConfig, section_defaults(TARGET_EMA)] = EmaConfig(**TARGET_EMA)

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if not self.ema.enabled:
            raise ValueError(
                "The EMA is the student's target, so ema.enabled must be true. "
                "For a target that equals the student, set ema.decay to 0"
            )
        return self
