"""The `lora` section."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from moediff.config.section import Section


class LoraSettings(Section):
    rank: Annotated[int, Field(gt=0, le=1024)] = 4
    """The rank of each adapter."""
    alpha: PositiveFloat = 8.0
    """The adapter's product is scaled by alpha / rank."""
    targets: tuple[str, ...] | None = None
    """The layers to adapt, by the ends of their names. Default: all that can be adapted."""
    init: Literal["gaussian", "kaiming"] = "gaussian"
    """A is normal with a std of 1 / rank, or uniform as in peft's default. B starts at zero."""
    dora: bool = False
    """Use DoRA: also learn the norm of each row, starting from the base's."""
    rslora: bool = False
    """Use rsLoRA: scale by alpha / √rank."""
    new_classes: bool | None = None
    """For `recipe: lora`: the data's classes replace the base's, and the label table is trained too.
    Default: only if the data have more classes than the base.
    """

    @field_validator("targets", mode="before")
    @classmethod
    def _check_list(cls, targets: Any) -> Any:
        if targets is not None and not (isinstance(targets, list | tuple) and targets):
            raise ValueError("give a list of layers, such as [to_q, to_v], or null for all of them")
        return targets

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)
