"""The `lora` section."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from moediff.config.section import Section


class LoraSettings(Section):
    rank: Annotated[int, Field(gt=0, le=1024)] = 4
    alpha: PositiveFloat = 8.0
    targets: tuple[str, ...] | None = None  # Ends of names. None stands for all that can be adapted.
    init: Literal["gaussian", "kaiming"] = "gaussian"
    dora: bool = False
    rslora: bool = False

    @field_validator("targets", mode="before")
    @classmethod
    def _check_list(cls, targets: Any) -> Any:
        if targets is not None and not (isinstance(targets, list | tuple) and targets):
            raise ValueError("give a list of layers, such as [to_q, to_v], or null for all of them")
        return targets

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)
