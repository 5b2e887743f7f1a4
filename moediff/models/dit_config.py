"""The `model` section: a preset, and changes to it."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from moediff.config.limits import MAX_TOKENS, MAX_WIDTH, Depth, Side, Width
from moediff.config.section import Section
from moediff.errors import either
from moediff.kernels.names import KernelName
from moediff.models.presets import PRESETS
from moediff.moe.config import MoEConfig


class DiTConfig(Section):
    preset: str | None = None
    """A published model. Keys beside it replace its values one by one, inside `moe` too."""
    input_size: Side = 32
    """The side of a latent, or of an image if there is no `vae`. Images are resized to suit it."""
    patch_size: PositiveInt = 2
    """The side of a patch. It must divide the input size."""
    in_channels: Width = 4
    """The channels of a latent or an image."""
    hidden_size: Annotated[int, Field(gt=0, le=MAX_WIDTH, multiple_of=4)] = 1152
    """The width of a token."""
    depth: Depth = 28
    """The number of blocks."""
    num_heads: Side = 16
    """Attention heads. They must divide the hidden size, unless `head_dim` is given."""
    head_dim: Width | None = None
    """The width of a head. Default: hidden size / heads."""
    mlp_ratio: Annotated[float, Field(gt=0, le=1024)] = 4.0
    """A dense MLP's width over the hidden size."""
    qk_norm: bool = False
    """Layer norm on queries and keys."""
    use_swiglu: bool = False
    """SwiGLU without biases in place of GELU. ProMoE keeps GELU either way, as published."""
    learn_sigma: bool = True
    """Doubles the output channels, as in the published weights. Only `ddpm` trains the second half."""
    num_classes: Annotated[int, Field(gt=0, le=10**7)] = 1000
    """A value other than the data's is refused.
    Default: the data's; 1000 for synthetic data and in `build_model`.
    """
    class_dropout_prob: Annotated[float, Field(ge=0, le=1)] = 0.1
    """How often training sees the null label. At 0 there is none, and so no guidance."""
    moe: MoEConfig | None = None
    """The experts. A dense model has none."""
    kernel: KernelName = "auto"
    """The backend of the MLPs and the experts."""

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        return self.in_channels, self.input_size, self.input_size

    @property
    def tokens_per_sample(self) -> int:
        return (self.input_size // self.patch_size) ** 2

    @property
    def mlp_width(self) -> int:
        return int(self.hidden_size * self.mlp_ratio)

    @property
    def null_label(self) -> int | None:
        """The label that stands for no class. A model trained without label dropout has none."""
        return self.num_classes if self.class_dropout_prob > 0 else None

    @property
    def own_classes(self) -> list[str]:
        """The paths of the user's classes that building this model would import."""
        return []

    def with_defaults(self) -> Self:
        """With the default settings of the user's classes written out. This imports them."""
        return self

    def architecture(self) -> dict[str, Any]:
        """The arguments of `DiT` that decide what it computes."""
        return self.model_dump(mode="json", exclude={"preset", "kernel"})

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or values.get("preset") is None:
            return values
        name = values["preset"]
        if not isinstance(name, str) or name not in PRESETS:
            raise ValueError(f"there is no preset {name!r}. Choose {either(PRESETS)}")
        merged = {**PRESETS[name], **values}
        if isinstance(values.get("moe"), Mapping):
            merged["moe"] = {**PRESETS[name].get("moe", {}), **values["moe"]}
        return merged

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        self._require_divisor("patch_size", "input_size")
        if self.head_dim is None:
            self._require_divisor("num_heads", "hidden_size")
        if self.tokens_per_sample > MAX_TOKENS:
            raise ValueError(f"a sample has {self.tokens_per_sample:,} tokens; the limit is {MAX_TOKENS:,}")
        if self.mlp_width == 0:
            raise ValueError(f"mlp_ratio {self.mlp_ratio} leaves the MLPs with no units")
        if self.moe is not None and self.moe.interleave and self.depth == 1:
            raise ValueError(
                "depth 1 has no second block to hold experts. Raise it, or set moe.interleave: false"
            )
        return self

    def _require_divisor(self, key: str, whole_key: str) -> None:
        part, whole = getattr(self, key), getattr(self, whole_key)
        if whole % part:
            valid = either(size for size in range(1, 65) if whole % size == 0)
            raise ValueError(f"{key} ({part}) must divide {whole_key} ({whole}). Values that work: {valid}")
