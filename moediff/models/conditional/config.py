"""The `adapters` and `controlnet` sections."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from moediff.config.section import Section, validate
from moediff.errors import UserError

CONTROLNET = "controlnet"  # The name of its condition, beside those of the adapters.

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


class Blur(Section):
    kind: Literal["blur"]
    sigma: Annotated[float, Field(gt=0, le=256)]


class Downscale(Section):
    kind: Literal["downscale"]
    factor: PositiveInt


Transform = Annotated[Grayscale | Blur | Downscale, Field(discriminator="kind")]


class BaseEncoderConfig(Section):
    transforms: tuple[Transform, ...] = ()


class IdentityConfig(BaseEncoderConfig):
    kind: Literal["identity"]


class CannyConfig(BaseEncoderConfig):
    kind: Literal["canny"]
    thresholds: tuple[NonNegativeFloat, PositiveFloat] = (100, 250)


class LearnedEncoderConfig(BaseEncoderConfig):
    path: Location
    fingerprint: str | None = None
    tuned: bool = False


class VisionConfig(LearnedEncoderConfig):
    kind: Literal["vision"]
    output: Literal["pooled", "projected", "class_token"] = "pooled"
    own_processor: bool = False


class DepthConfig(LearnedEncoderConfig):
    kind: Literal["depth"]
    path: Location = "Intel/dpt-hybrid-midas"


class HedConfig(LearnedEncoderConfig):
    kind: Literal["hed"]
    path: Location = "lllyasviel/Annotators"


EncoderConfig = Annotated[
    VisionConfig | DepthConfig | HedConfig | CannyConfig | IdentityConfig, Field(discriminator="kind")
]


class AdapterConfig(Section):
    encoder: EncoderConfig
    mapper: Mapper
    mode: Mode
    rank: Annotated[int, Field(gt=0, le=4096)] | Annotated[float, Field(gt=0, le=1)]
    c_dim: Annotated[int, Field(gt=0, le=16_384)]
    lora_scale: float = 1.0
    optimize: bool = False
    cfg: bool = True
    enable: bool = True
    init_from: Location | None = None
    init_name: Location | None = None
    init_subset: bool = False
    checksum: str | None = None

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
    encoder: EncoderConfig = DepthConfig(kind="depth")
    scale: float = 1.0
    checksum: str | None = None

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        if self.encoder.kind == "vision" or getattr(self.encoder, "tuned", False):
            raise ValueError("its encoder must make a map, and cannot be tuned")
        return self


def _each_by_name(values: Any) -> Any:
    """One at a time, so that a message says which adapter it is about."""
    if not isinstance(values, Mapping):
        raise ValueError("it takes a section for each adapter, under the adapter's name")
    adapters = {}
    for name, settings in values.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII)):
            raise ValueError(f"{name!r} is no name. Begin with a letter, and go on with digits, _ or -")
        if name == CONTROLNET:
            raise ValueError(f"the name {name} is kept for the section of that name. Choose another")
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
    """The sections of a run's config that say what steers its base."""

    adapters: AdapterConfigs
    controlnet: ControlNetConfig | None = None

    @property
    def enabled(self) -> dict[str, AdapterConfig]:
        """By name, so that the order in a file changes no sum."""
        return {name: adapter for name, adapter in sorted(self.adapters.items()) if adapter.enable}
