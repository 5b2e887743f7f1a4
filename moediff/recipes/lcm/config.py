"""The schema of a consistency distillation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from moediff.config.schema import EmaConfig
from moediff.config.section import Section, section_defaults
from moediff.recipes.config import FromBaseConfig

TARGET_EMA: dict[str, Any] = {"decay": 0.95, "warmup": False}


class LcmSettings(Section):
    guidance: float = 5.5
    """The teacher's classifier-free guidance scale, which is distilled into the student. 1 is no guidance,
    where PixArt's code counts from 0.
    """
    grid_steps: Annotated[int, Field(gt=0, le=100_000)] = 50
    """Intervals between noise and data. For DDPM it must divide the number of timesteps."""
    loss: Literal["huber", "l2"] = "huber"
    """√(d² + c²) − c, or d² with `l2`, where d is the student's prediction minus the target's."""
    huber_c: PositiveFloat = 0.001
    """The c of `huber`."""
    null_mask: Literal["caption", "empty"] = "caption"
    """The attention mask with which a PixArt teacher reads the null caption: the real caption's, as in the
    published code, or the empty prompt's, as in sampling.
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
