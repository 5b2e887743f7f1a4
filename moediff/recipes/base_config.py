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
    weights: Literal["ema", "live"] | None = None
    checksum: str | None = None
    kernel: KernelName = "auto"


class FromBaseConfig(RunConfig):
    """Keys that `vae`, `text_encoder`, `objective` and `sample` leave out are the base's."""

    base: BaseModelConfig
    data: Annotated[DataConfig | TextDataConfig, Field(discriminator="kind")]
    prompt_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    vae: VaeConfig | None = None
    text_encoder: TextEncoderConfig | None = None
    objective: Any = None  # Its schema is known once the base is open.
    sample: SampleConfig = SampleConfig()
