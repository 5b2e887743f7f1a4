"""The `model` section of a UNet: a preset, and changes to it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from moediff.config.limits import MAX_WIDTH, Width
from moediff.config.section import Fraction, Section
from moediff.errors import either

# The CIFAR-10 networks of Ho et al. and of Song et al., as DDAE (Xiang et al.) builds them.
UNET_PRESETS: dict[str, dict[str, Any]] = {
    "ddpm": {"stem_width": 128, "widths": (128, 256, 256, 256), "blocks_per_level": 2, "resampling": "conv"},
    "ddpmpp": {"stem_width": 128, "widths": (256, 256, 256), "blocks_per_level": 4, "resampling": "resnet"},
}
# For each objective, the settings of a new network that differ from those sections' defaults.
PUBLISHED_SECTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "ddpm": {
        "objective": {"time_input": "fraction"},
        "sample": {"solver": "ddim", "spacing": "leading", "steps": 100, "clip": True},
    },
    "edm": {"sample": {"solver": "heun", "steps": 18, "clip": True}},
}
PLAIN_BLOCKS = {
    "conv": {"Down": "DownBlock2D", "Up": "UpBlock2D"},
    "resnet": {"Down": "ResnetDownsampleBlock2D", "Up": "ResnetUpsampleBlock2D"},
}


class UNetConfig(Section):
    preset: Literal["ddpm", "ddpmpp"] | None = None
    """A published network. Keys beside it replace its values one by one."""
    input_size: Annotated[int, Field(ge=2, le=4096)] = 32
    """The side that images are resized to."""
    in_channels: Width = 3
    """1 for grey, or 3 for colour."""
    stem_width: Annotated[int, Field(ge=4, le=MAX_WIDTH, multiple_of=2)] = 128
    """The width of the first convolution and of the sinusoidal time embedding."""
    widths: Annotated[tuple[Width, ...], Field(min_length=1)] = (128, 256, 256, 256)
    """The channels at each level. Each level after the first halves the resolution."""
    blocks_per_level: Annotated[int, Field(gt=0, le=64)] = 2
    """Residual blocks in each level of the encoder. The decoder has one more."""
    resampling: Literal["conv", "resnet"] = "conv"
    """Whether downsampling and upsampling use a convolution or a residual block."""
    attention_sizes: tuple[PositiveInt, ...] = (16,)
    """The resolutions that have attention. The middle block always has it."""
    head_dim: PositiveInt | None = None
    """The width of an attention head. Default: that of the level, so one head."""
    norm_groups: PositiveInt = 32
    """The number of groups in every group norm but the last."""
    output_norm_groups: PositiveInt = 8
    """The number of groups in the last group norm."""
    dropout: Fraction = 0.0
    """The dropout rate in the residual blocks."""

    @property
    def sizes(self) -> list[int]:
        """The side of each level's feature maps."""
        return [self.input_size >> level for level in range(len(self.widths))]

    def architecture(self) -> dict[str, Any]:
        """The arguments of `PixelUNet`."""
        down, up = (
            [f"Attn{way}Block2D" if size in self.attention_sizes else plain for size in self.sizes]
            for way, plain in PLAIN_BLOCKS[self.resampling].items()
        )
        return {
            "widths": list(self.widths),
            "stem_width": self.stem_width,
            "output_norm_groups": self.output_norm_groups,
            "label_size": 0,
            "sample_size": self.input_size,
            "in_channels": self.in_channels,
            "out_channels": self.in_channels,
            "layers_per_block": self.blocks_per_level,
            "down_block_types": down,
            "up_block_types": up[::-1],
            "downsample_type": self.resampling,
            "upsample_type": self.resampling,
            "attention_head_dim": self.head_dim,
            "norm_num_groups": self.norm_groups,
            "dropout": self.dropout,
            "time_embedding_dim": 4 * self.stem_width,
            "flip_sin_to_cos": False,
            "freq_shift": 1,
        }

    @staticmethod
    def describing(architecture: Mapping[str, Any]) -> dict[str, Any]:
        """This section's keys for a `PixelUNet` with these arguments, as far as the keys can express them."""
        size, blocks = architecture["sample_size"], architecture["down_block_types"]
        size = size if isinstance(size, int) else size[0]
        return {
            **{
                key: architecture[key]
                for key in ("in_channels", "stem_width", "output_norm_groups", "dropout")
            },
            "input_size": size,
            "widths": tuple(architecture["widths"]),
            "blocks_per_level": architecture["layers_per_block"],
            "resampling": architecture["downsample_type"],
            "attention_sizes": tuple(size >> level for level, name in enumerate(blocks) if "Attn" in name),
            "head_dim": architecture["attention_head_dim"],
            "norm_groups": architecture["norm_num_groups"],
        }

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        name = values.get("preset") if isinstance(values, Mapping) else None
        return {**UNET_PRESETS.get(name, {}), **values} if isinstance(name, str) else values

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        levels = len(self.widths)
        if self.input_size % 2 ** (levels - 1):
            raise ValueError(f"input_size ({self.input_size}) cannot be halved for {levels} levels of widths")
        if strays := set(self.attention_sizes) - set(self.sizes):
            raise ValueError(
                f"attention_sizes has {min(strays)}, but the levels have {either(self.sizes)}. "
                "Choose among those, or set it to []"
            )
        attended = [
            width for width, size in zip(self.widths, self.sizes, strict=True) if size in self.attention_sizes
        ]
        self._require_divisor("norm_groups", [self.stem_width, *self.widths])
        self._require_divisor("output_norm_groups", [self.widths[0]])
        self._require_divisor("head_dim", [*attended, self.widths[-1]])
        return self

    def _require_divisor(self, key: str, widths: list[int]) -> None:
        divisor = getattr(self, key)
        if divisor and (misfits := [width for width in widths if width % divisor]):
            valid = either(n for n in range(1, 65) if not any(width % n for width in widths))
            raise ValueError(
                f"{key} ({divisor}) must divide the width {misfits[0]}. Values that work: {valid}"
            )
