"""The schema of a run that trains all of a PixArt."""

from typing import Annotated, Literal

from pydantic import Field

from moediff.config.schema import RunConfig
from moediff.config.section import section_defaults
from moediff.data.config import VaeConfig
from moediff.data.text.config import TextDataConfig, TextEncoderConfig
from moediff.diffusion.config import DdpmConfig, ObjectiveConfig, SampleConfig
from moediff.families.pixart.config import PixArtModelConfig


class PixArtConfig(RunConfig):
    """With `init_from`, keys that `model` and the last four sections leave out are the stored model's."""

    recipe: Literal["pixart"] = "pixart"
    """All of a PixArt."""
    init_from: str | None = None
    """A run, a checkpoint, an export or a diffusers pipeline to start from, with its settings."""
    init_weights: Literal["ema", "live"] | None = None
    """Which weights of `init_from`. Default: its `sample.weights`."""
    model: PixArtModelConfig = PixArtModelConfig()
    data: TextDataConfig
    prompt_dropout: Annotated[float, Field(ge=0, le=1)] = 0.1
    """How often a sample gets the empty caption or the null label."""
    vae: VaeConfig | None = None
    text_encoder: TextEncoderConfig = TextEncoderConfig()
    objective: Annotated[ObjectiveConfig, section_defaults({"kind": "ddpm"})] = DdpmConfig()
    sample: SampleConfig = SampleConfig()
