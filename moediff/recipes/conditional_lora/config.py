"""The schema of a conditional LoRA run."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from moediff.adapters.conditional.config import AdapterConfigs, ControlNetConfig, Controls, Location
from moediff.config.section import Section
from moediff.recipes.config import FromBaseConfig, Probability


class PreviewConfig(Section):
    path: Location | dict[str, Location] | None = None
    """A folder of images to take as conditions, or a folder for each adapter by name."""
    count: Annotated[int, Field(gt=0, le=256)] = 4
    """The number of columns in a preview."""
    encoded: bool = False
    """Show a frozen encoder's map in place of the image."""


class ConditionalLoraConfig(FromBaseConfig):
    recipe: Literal["conditional_lora"] = "conditional_lora"
    """Adapters that follow an image's style or structure."""
    adapters: AdapterConfigs
    controlnet: ControlNetConfig | None = None
    init_from: Location | None = None
    """A run, a checkpoint or a LoRAdapter folder to load all adapters from.

    If `base` is left out, a run of adapters also supplies its base and its `adapters` section, and any other
    model becomes the base.
    """
    prompt_dropout: Probability = 0.05
    condition_dropout: Probability = 0.05
    """How often an adapter's image is replaced by grey before the encoder, independently for each adapter."""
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
