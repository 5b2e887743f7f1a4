"""The schema of `recipe: lcm_lora`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import WrapValidator, model_validator

from moediff.adapters.lora.settings import LoraSettings
from moediff.recipes.lcm.config import DistillationConfig

PUBLISHED_LORA: dict[str, Any] = {"rank": 32, "init": "kaiming"}


def _with_published_defaults(values: Any, check: Callable[[Any], LoraSettings]) -> LoraSettings:
    """The defaults do not count as given, so that an adapter in `init_from` can replace them."""
    if not isinstance(values, Mapping):
        return check(values)
    return LoraSettings.model_construct(set(values), **dict(check({**PUBLISHED_LORA, **values})))


class LcmLoraConfig(DistillationConfig):
    recipe: Literal["lcm_lora"] = "lcm_lora"
    """An LCM student that consists of low-rank adapters on its teacher."""
    lora: Annotated[LoraSettings, WrapValidator(_with_published_defaults)] = LoraSettings.model_construct(
        set(), **PUBLISHED_LORA
    )

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if self.lora.new_classes:
            raise ValueError(
                "a teacher cannot teach classes that it lacks, so remove lora.new_classes. "
                "Train them with recipe=lora, and then distil that run"
            )
        return self
