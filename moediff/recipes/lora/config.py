"""The schema of `recipe: lora`."""

from typing import Literal

from moediff.adapters.lora.settings import LoraSettings
from moediff.recipes.config import FromBaseConfig


class LoraConfig(FromBaseConfig):
    recipe: Literal["lora"] = "lora"
    """Low-rank adapters on a frozen base."""
    lora: LoraSettings = LoraSettings()
