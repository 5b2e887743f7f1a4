"""The schema of a consistency distillation."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from moediff.config.schema import EmaConfig
from moediff.config.section import Section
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


def _with_target_defaults(values: Any) -> Any:
    return {**TARGET_EMA, **values} if isinstance(values, Mapping) else values


class LcmConfig(DistillationConfig):
    recipe: Literal["lcm"] = "lcm"
    ema: Annotated[EmaConfig, BeforeValidator(_with_target_defaults)] = EmaConfig(**TARGET_EMA)
