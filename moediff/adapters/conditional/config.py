"""The `adapters` and `controlnet` sections."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from moediff.config.section import Section, validate
from moediff.errors import UserError

CONTROLNET = "controlnet"  # The name of the ControlNet's condition, beside the adapters' names.

Location = Annotated[str, Field(min_length=1)]
Mapper = Literal["vector", "pyramid", "pyramid_xl"]
Mode = Literal[
    "only_cross",
    "only_self",
    "only_value",
    "full_attention",
    "only_conv",
    "only_first_conv",
    "only_res_conv",
    "no_cross",
    "full",
    "b-lora",
    "b-lora_content",
    "b-lora_style",
    "sdxl_cross",
    "sdxl_self",
    "sdxl_inner",
]


class Grayscale(Section):
    kind: Literal["grayscale"]
    """Removes the colour."""


class Blur(Section):
    kind: Literal["blur"]
    """A Gaussian blur."""
    sigma: Annotated[float, Field(gt=0, le=256)]
    """The standard deviation of the blur, in pixels."""


class Downscale(Section):
    kind: Literal["downscale"]
    """Lowers the resolution, and resizes the result back."""
    factor: PositiveInt
    """The height and the width are divided by this before they are restored."""


Transform = Annotated[Grayscale | Blur | Downscale, Field(discriminator="kind")]


class BaseEncoderConfig(Section):
    transforms: tuple[Transform, ...] = ()
    """Applied to the image first, in order, in training and in sampling."""


class IdentityConfig(BaseEncoderConfig):
    kind: Literal["identity"]
    """The image itself."""


class CannyConfig(BaseEncoderConfig):
    kind: Literal["canny"]
    """Hard edges."""
    thresholds: tuple[NonNegativeFloat, PositiveFloat] = (100, 250)
    """The low and the high threshold of OpenCV's hysteresis."""


class LearnedEncoderConfig(BaseEncoderConfig):
    path: Location
    """A folder or a Hugging Face name. For `hed` it may also be the weights file."""
    fingerprint: str | None = None
    """Checksum of the encoder's weights.

    Other weights are refused when resuming or sampling. Default: filled in.
    """
    tuned: bool = False
    """Make its weights part of the adapter: trained, saved and loaded with it. It stays in eval mode."""


class VisionConfig(LearnedEncoderConfig):
    kind: Literal["vision"]
    """One vector for the image."""
    output: Literal["pooled", "projected", "class_token"] = "pooled"
    """Which output is the vector.

    `projected` is CLIP's image embedding, and `class_token` suits a model with no trained pooler.
    """
    own_processor: bool = False
    """Resize with the model's image processor, as LoRAdapter does for OpenAI's CLIPs.

    Otherwise only the size, mean and std are taken from the processor.
    """


class DepthConfig(LearnedEncoderConfig):
    kind: Literal["depth"]
    """A depth map."""
    path: Location = "Intel/dpt-hybrid-midas"


class HedConfig(LearnedEncoderConfig):
    kind: Literal["hed"]
    """Soft edges."""
    path: Location = "lllyasviel/Annotators"


EncoderConfig = Annotated[
    VisionConfig | DepthConfig | HedConfig | CannyConfig | IdentityConfig, Field(discriminator="kind")
]


class AdapterConfig(Section):
    encoder: EncoderConfig
    mapper: Mapper
    """`vector` for a `vision` encoder, and a pyramid for the others."""
    mode: Mode
    """Which layers are adapted."""
    rank: Annotated[int, Field(gt=0, le=4096)] | Annotated[float, Field(gt=0, le=1)]
    """The adapter's rank. With a decimal point it is a fraction of each layer's input width, so `1.0` is not
    `1`.
    """
    c_dim: Annotated[int, Field(gt=0, le=16_384)]
    """The width of the condition that the mapper gives each layer."""
    lora_scale: float = 1.0
    """The adapter's strength."""
    optimize: bool = False
    """Whether it is trained. A frozen adapter must be loaded."""
    cfg: bool = True
    """Whether classifier-free guidance amplifies the adapter.

    If so, the unconditional pass is conditioned on a grey image.
    """
    enable: bool = True
    """False leaves the adapter out."""
    init_from: Location | None = None
    """A run, a checkpoint or a LoRAdapter folder to load it from. Default: the run's `init_from`."""
    init_name: Location | None = None
    """The adapter's name in `init_from`. Default: NAME."""
    init_subset: bool = False
    """Load only the layers that both adapters have, such as `b-lora_style` from `b-lora`.

    Otherwise both must adapt the same layers.
    """
    checksum: str | None = None
    """Checksum of a frozen adapter's weights. A resumed run refuses other weights. Default: filled in."""

    @property
    def holds_encoder(self) -> bool:
        """Whether the encoder's weights are trained, saved and loaded with the adapter's."""
        return isinstance(self.encoder, LearnedEncoderConfig) and self.encoder.tuned

    @model_validator(mode="after")
    def _check_chain(self) -> Self:
        if (self.mapper == "vector") != (self.encoder.kind == "vision"):
            suits = "vector" if self.encoder.kind == "vision" else "pyramid or pyramid_xl"
            raise ValueError(f"the encoder {self.encoder.kind} needs the mapper {suits}, not {self.mapper}")
        if self.optimize and self.lora_scale == 0:
            raise ValueError("lora_scale 0 turns it off, so it cannot be trained. Set enable to false")
        return self


class ControlNetConfig(Section):
    path: Location
    """A diffusers `ControlNetModel`, as a folder or a Hugging Face name."""
    encoder: EncoderConfig = DepthConfig(kind="depth")
    """The encoder that makes the ControlNet's condition. It can be neither `vision` nor `tuned`."""
    scale: float = 1.0
    """The ControlNet's strength."""
    checksum: str | None = None
    """Checksum of the ControlNet's weights. Other weights are refused. Default: filled in."""

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        if self.encoder.kind == "vision" or getattr(self.encoder, "tuned", False):
            raise ValueError("its encoder must make a map, and cannot be tuned")
        return self


def _each_by_name(values: Any) -> Any:
    """Validate one adapter at a time, so that an error can name the adapter that it is about."""
    if not isinstance(values, Mapping):
        raise ValueError("it takes a section for each adapter, under the adapter's name")
    adapters = {}
    for name, settings in values.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII)):
            raise ValueError(
                f"{name!r} is not a valid name. Start with a letter, and use only letters, digits, _ and -"
            )
        if name == CONTROLNET:
            raise ValueError(f"the name {name} is reserved for the section of that name. Choose another")
        if not isinstance(settings, Mapping | AdapterConfig):
            raise ValueError(f"{name} is a section and takes keys, not the value {settings!r}")
        try:
            adapters[name] = validate(AdapterConfig, settings)  # type: ignore[arg-type]
        except UserError as error:
            raise ValueError(f"in {name}, {str(error).removesuffix('.')}") from None
    if not any(adapter.enable for adapter in adapters.values()):
        raise ValueError("at least one adapter must be enabled")
    return adapters


AdapterConfigs = Annotated[dict[str, AdapterConfig], BeforeValidator(_each_by_name)]


class Controls(Section):
    """The sections of a run's config that say what its base model is conditioned on."""

    adapters: AdapterConfigs
    controlnet: ControlNetConfig | None = None

    @property
    def enabled(self) -> dict[str, AdapterConfig]:
        """The enabled adapters, sorted by name so that their order in a file cannot change the rounding."""
        return {name: adapter for name, adapter in sorted(self.adapters.items()) if adapter.enable}
