"""The sections of every recipe that starts from a trained model: LCM, LoRA and conditional LoRA."""

from typing import Annotated, Any, Literal

from pydantic import Field

from moediff.config.schema import RunConfig
from moediff.config.section import Section
from moediff.data.config import DataConfig, VaeConfig
from moediff.data.text.config import TextDataConfig, TextEncoderConfig
from moediff.diffusion.config import SampleConfig
from moediff.kernels.names import KernelName


class BaseModelConfig(Section):
    path: Annotated[str, Field(min_length=1)]
    """A run, a checkpoint, an export, a snapshot, or a diffusers pipeline as a folder or a Hugging Face name.
    For LCM it is the teacher.
    """
    weights: Literal["ema", "live"] | None = None
    """Which of its weights. Default: its `sample.weights`."""
    checksum: str | None = None
    """Of all its weights in fp32. A base with another one is refused. Default: filled in."""
    kernel: KernelName = "auto"
    """The backend of a base that is one of our models."""


class FromBaseConfig(RunConfig):
    """Keys that `vae`, `text_encoder`, `objective` and `sample` leave out are the base's."""

    base: BaseModelConfig
    data: Annotated[DataConfig | TextDataConfig, Field(discriminator="kind")]
    prompt_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    """How often a sample gets the empty caption or the null label."""
    vae: VaeConfig | None = None
    text_encoder: TextEncoderConfig | None = None
    objective: Any = None  # Its schema is known once the base is open.
    """Keys of the base's kind of objective, which replace its values. Default: the base's."""
    sample: SampleConfig = SampleConfig()
