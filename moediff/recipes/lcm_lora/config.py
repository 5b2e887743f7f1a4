"""The schema of `recipe: lcm_lora`."""

from typing import Annotated, Any, Literal

from moediff.adapters.lora.settings import LoraSettings
from moediff.config.section import section_defaults
from moediff.recipes.lcm.config import DistillationConfig

PUBLISHED_LORA: dict[str, Any] = {"rank": 32, "init": "kaiming"}


class LcmLoraConfig(DistillationConfig):
    recipe: Literal["lcm_lora"] = "lcm_lora"
    """An LCM student that consists of low-rank adapters on its teacher."""
    lora: Annotated[LoraSettings, section_defaults(PUBLISHED_LORA)] = LoraSettings(**PUBLISHED_LORA)
