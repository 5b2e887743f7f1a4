"""The schema of a conditional LoRA run."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from moediff.config.section import Section
from moediff.models.conditional.config import AdapterConfigs, ControlNetConfig, Controls, Location
from moediff.recipes.base_config import FromBaseConfig

Probability = Annotated[float, Field(ge=0, le=1)]


class PreviewConfig(Section):
    path: Location | dict[str, Location] | None = None
    count: Annotated[int, Field(gt=0, le=256)] = 4
    encoded: bool = False


class ConditionalLoraConfig(FromBaseConfig):
    recipe: Literal["conditional_lora"] = "conditional_lora"
    adapters: AdapterConfigs
    controlnet: ControlNetConfig | None = None
    init_from: Location | None = None
    prompt_dropout: Probability = 0.05
    condition_dropout: Probability = 0.05
    preview: PreviewConfig = PreviewConfig()

    @model_validator(mode="after")
    def _check_snapshots(self) -> Self:
        if self.snapshot.every:
            raise ValueError(
                "Conditional adapters cannot be merged into a diffusers model, so remove snapshot.every. "
                "checkpoint.keep_every keeps them"
            )
        return self

    @property
    def controls(self) -> Controls:
        return Controls(adapters=self.adapters, controlnet=self.controlnet)
