"""The `model` section of a PixArt, and the arguments of diffusers' class that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from moediff.config.limits import MAX_TOKENS, MAX_WIDTH, Depth, Side, Width
from moediff.config.section import Section
from moediff.errors import either
from moediff.moe.config import MoEConfig

CLASS_NAME, MOE_CLASS_NAME = "PixArtTransformer2DModel", "MoEPixArt"

# XL/2 at each published size. Whatever a preset leaves out is the default of `PixArtModelConfig`.
PRESETS: dict[str, dict[str, Any]] = {
    "pixart_alpha_256": {"input_size": 32},
    "pixart_alpha_512": {"input_size": 64},
    "pixart_alpha_1024": {"input_size": 128, "interpolation_scale": 2.0, "micro_conditions": True},
    **{
        f"pixart_sigma_{size}": {"input_size": size // 8, "interpolation_scale": size / 512}
        for size in (256, 512, 1024, 2048)
    },
}


class PixArtModelConfig(Section):
    preset: str | None = None
    """`pixart_alpha_{256,512,1024}` or `pixart_sigma_{256,512,1024,2048}`.
    It sets each key but `moe` that is not given beside it, also over `init_from`.
    """
    input_size: Side = 64
    """The side of a square latent, or of an image if there is no `vae`."""
    patch_size: PositiveInt = 2
    """The side of a patch. It must divide the input size."""
    in_channels: Width = 4
    """The channels of a latent or an image."""
    hidden_size: Annotated[int, Field(gt=0, le=MAX_WIDTH, multiple_of=4)] = 1152
    """The width of a token. With micro-conditions, 3 must divide it too."""
    depth: Depth = 28
    """The number of blocks."""
    num_heads: Side = 16
    """Attention heads. They must divide the hidden size."""
    caption_channels: Width = 4096
    """The text encoder's width."""
    learn_sigma: bool = True
    """Also predict the variance."""
    interpolation_scale: PositiveFloat = 1.0
    """Divides the positions of patches."""
    micro_conditions: bool = False
    """Condition the model on the original size and the bucket's ratio; in sampling, those of the output."""
    moe: MoEConfig | None = None
    """The MoE layers. Without this section the model is dense, or has the experts of `init_from`."""

    def architecture(self) -> dict[str, Any]:
        """The arguments of diffusers' class, and with experts also `moe`."""
        return {
            "sample_size": self.input_size,
            "patch_size": self.patch_size,
            "in_channels": self.in_channels,
            "out_channels": self.in_channels * (1 + self.learn_sigma),
            "num_layers": self.depth,
            "num_attention_heads": self.num_heads,
            "attention_head_dim": self.hidden_size // self.num_heads,
            "cross_attention_dim": self.hidden_size,
            "caption_channels": self.caption_channels,
            "interpolation_scale": self.interpolation_scale,
            "use_additional_conditions": self.micro_conditions,
            **({"moe": self.moe.with_defaults().model_dump(mode="json")} if self.moe else {}),
        }

    @staticmethod
    def keys_of(architecture: Mapping[str, Any]) -> dict[str, Any]:
        """The section that describes a stored model."""
        size, channels = architecture["sample_size"], architecture["in_channels"]
        return {
            "input_size": size,
            "patch_size": architecture["patch_size"],
            "in_channels": channels,
            "hidden_size": architecture["num_attention_heads"] * architecture["attention_head_dim"],
            "depth": architecture["num_layers"],
            "num_heads": architecture["num_attention_heads"],
            "caption_channels": architecture["caption_channels"],
            "learn_sigma": architecture["out_channels"] == 2 * channels,
            "interpolation_scale": architecture.get("interpolation_scale") or max(size // 64, 1),
            "micro_conditions": has_micro_conditions(architecture),
            "moe": architecture.get("moe"),
        }

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or values.get("preset") is None:
            return values
        name = values["preset"]
        if not isinstance(name, str) or name not in PRESETS:
            raise ValueError(f"there is no preset {name!r}. Choose {either(PRESETS)}")
        defaults = {key: field.default for key, field in cls.model_fields.items() if key != "moe"}
        return {**defaults, **PRESETS[name], **values}  # A preset sets every size, also over `init_from`.

    def checked(self) -> Self:
        """Raise a `ValueError` for sizes that do not fit.

        Not a validator, since `init_from` may set more keys.
        """
        if (tokens := (self.input_size // self.patch_size) ** 2) > MAX_TOKENS:
            raise ValueError(f"a sample has {tokens:,} tokens; the limit is {MAX_TOKENS:,}")
        for key, whole_key in (("patch_size", "input_size"), ("num_heads", "hidden_size")):
            part, whole = getattr(self, key), getattr(self, whole_key)
            if whole % part:
                raise ValueError(f"model.{key} ({part}) must divide model.{whole_key} ({whole})")
        if self.micro_conditions and self.hidden_size % 3:
            raise ValueError(f"With micro-conditions, 3 must divide model.hidden_size ({self.hidden_size})")
        if self.moe:
            self.moe.check_depth(self.depth)
        return self


def has_micro_conditions(architecture: Mapping[str, Any]) -> bool:
    """If the argument is unset, diffusers decides by the sample size."""
    given = architecture.get("use_additional_conditions")
    return architecture["sample_size"] == 128 if given is None else bool(given)
