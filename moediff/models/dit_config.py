"""The `model` section: a preset, and changes to it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from moediff.config.dotted import is_dotted, name_or_class
from moediff.config.limits import MAX_TOKENS, MAX_WIDTH, Depth, Side, Width
from moediff.config.own_settings import settings_with_defaults
from moediff.config.section import Section
from moediff.errors import either
from moediff.kernels.names import KernelName
from moediff.models.presets import PRESETS
from moediff.moe.config import MlpKind, MoEConfig

# Each of these keys can name a user's class, whose settings are under `<key>_settings`.
REPLACEABLE_PARTS = ("attention", "norm")
# The first release lacks these keys.
LATER_KEYS = ("diffusers", "rope", "rope_input_size", "mlp")


class DiffusersDiTConfig(Section):
    activation_fn: Literal[
        "gelu-approximate", "gelu", "geglu", "geglu-approximate", "swiglu", "linear-silu"
    ] = "gelu-approximate"
    """The MLPs' activation. Only the default runs in the fused kernels, and allows experts."""
    norm_eps: PositiveFloat = 1e-5
    """The epsilon of the norm before each MLP. The original DiT has 1e-6."""
    norm_elementwise_affine: bool = False
    """Gives the norm before each MLP a weight and a bias."""
    block_embeddings: bool = False
    """Gives each block its own timestep and label embeddings, as a DiT that was trained in diffusers has."""


class DiTConfig(Section):
    preset: str | None = None
    """The name of a published model. Other keys override its values one by one, inside `moe` too."""
    input_size: Side = 32
    """The side of a latent, or of an image if there is no `vae`. Images are resized to match.
    Buckets have about the same area. It may differ from that of `init_from`.
    """
    patch_size: PositiveInt = 2
    """The side of a patch. It must divide the input size."""
    in_channels: Width = 4
    """The channels of a latent or an image."""
    hidden_size: Annotated[int, Field(gt=0, le=MAX_WIDTH, multiple_of=4)] = 1152
    """The width of a token."""
    depth: Depth = 28
    """The number of blocks."""
    num_heads: Side = 16
    """The number of attention heads. It must divide the hidden size, unless `head_dim` is given."""
    head_dim: Width | None = None
    """The width of a head. Default: hidden size / heads."""
    mlp_ratio: Annotated[float, Field(gt=0, le=1024)] = 4.0
    """The width of a dense MLP, as a multiple of the hidden size."""
    qk_norm: bool | Literal["rms"] = False
    """Normalises queries and keys: `true` with layer norm, `rms` with RMSNorm."""
    rope: bool = False
    """Turns queries and keys by their row and column (2-D RoPE). The position table is still added."""
    rope_input_size: Side | None = None
    """The input size at which RoPE's positions are whole numbers. At any other, they are scaled to cover the
    same area. Keep the pretraining size when you fine-tune at another. Default: `input_size`.
    """
    attention: Annotated[str, name_or_class("standard")] = "standard"
    """The attention of every block: multi-head self-attention, or your own module."""
    attention_settings: dict[str, Any] = Field(default_factory=dict)
    """The keys that your attention's nested class `Settings` declares."""
    norm: Annotated[str, name_or_class("layer_norm", "rms_norm")] = "layer_norm"
    """The norm before each adaLN modulation, in the blocks and in the output head:
    `layer_norm` without weights, `rms_norm` with a gain, or your own module.
    """
    norm_settings: dict[str, Any] = Field(default_factory=dict)
    """The keys that your norm's nested class `Settings` declares."""
    use_swiglu: bool = False
    """Uses SwiGLU without biases instead of GELU. ProMoE keeps GELU either way, as published."""
    mlp: MlpKind = "standard"
    """With `swiglu`, every MLP and expert is a SwiGLU with biases, whatever the router. Where it replaces a
    GELU, its default width is two thirds of that one's, so that it costs the same.
    """
    learn_sigma: bool = True
    """Doubles the output channels, as in the published weights. Only `ddpm` trains the second half."""
    num_classes: Annotated[int, Field(gt=0, le=10**7)] = 1000
    """The number of classes. A value that differs from the data's is refused.
    Default: the data's; 1000 for synthetic data and in `build_model`.
    """
    class_dropout_prob: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The probability that training replaces a label by the null label.
    At 0 the model has no null label, and so no classifier-free guidance.
    """
    moe: MoEConfig | None = None
    """The MoE layers. Without this section the model is dense."""
    diffusers: DiffusersDiTConfig | None = None
    """With this section, the model computes as diffusers' DiT does, whose timestep embedding has other
    frequencies than the original's. It is inherited from a `DiTPipeline`.
    """
    kernel: KernelName = "auto"
    """The backend of the MLPs and the experts."""

    def __hash__(self) -> int:
        return hash(tuple(value for _, value in self if not isinstance(value, dict)))

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        return self.in_channels, self.input_size, self.input_size

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and the columns of patches at the model's own size."""
        side = self.input_size // self.patch_size
        return side, side

    @property
    def tokens_per_sample(self) -> int:
        return (self.input_size // self.patch_size) ** 2

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_heads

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
        return [*self._own_parts().values(), *(self.moe.own_classes if self.moe else [])]

    def with_defaults(self) -> Self:
        """With RoPE's size and the default settings of the user's classes written out. This imports them."""
        changes: dict[str, Any] = {"moe": self.moe.with_defaults()} if self.moe else {}
        if self.rope:
            changes["rope_input_size"] = self.rope_input_size or self.input_size
        for part, path in self._own_parts().items():
            key = f"{part}_settings"
            changes[key] = settings_with_defaults(f"model.{part}", path, f"model.{key}", getattr(self, key))
        return self.model_copy(update=changes)

    def architecture(self) -> dict[str, Any]:
        """The arguments of `DiT` that decide what it computes.

        Parts that keep their default are left out, so that earlier releases can open such a model.
        """
        defaults = {key: field.default for key, field in type(self).model_fields.items()}
        left_out = {key for key in (*LATER_KEYS, *REPLACEABLE_PARTS) if getattr(self, key) == defaults[key]}
        left_out |= {f"{part}_settings" for part in REPLACEABLE_PARTS if part not in self._own_parts()}
        return self.model_dump(mode="json", exclude={"preset", "kernel", *left_out})

    def _own_parts(self) -> dict[str, str]:
        return {part: path for part in REPLACEABLE_PARTS if is_dotted(path := getattr(self, part))}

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
        if self.moe is not None:
            self.moe.check_depth(self.depth)
        return self

    @model_validator(mode="after")
    def _check_own_parts(self) -> Self:
        for part in REPLACEABLE_PARTS:
            if getattr(self, f"{part}_settings") and part not in self._own_parts():
                raise ValueError(f"{part}_settings is for a class of your own, and {part} names none")
        for key in "qk_norm", "rope":
            if getattr(self, key) and is_dotted(self.attention):
                what = "the norms" if key == "qk_norm" else "the rotation"
                raise ValueError(f"{key} would have no effect on {self.attention}. Put {what} in that class")
        return self

    @model_validator(mode="after")
    def _check_modern_block(self) -> Self:
        if self.rope and self.head_width % 4:
            raise ValueError(f"rope needs heads whose width is a multiple of 4, not {self.head_width}")
        if self.rope_input_size is not None and not self.rope:
            raise ValueError("rope_input_size needs rope: true")
        if self.use_swiglu and self.mlp != "standard":
            raise ValueError("use_swiglu and mlp describe two kinds of SwiGLU. Leave out use_swiglu")
        return self

    @model_validator(mode="after")
    def _check_diffusers(self) -> Self:
        if self.diffusers and (self.use_swiglu or self.mlp != "standard" or self.norm != "layer_norm"):
            raise ValueError(
                "the diffusers section sets the MLPs and the norms. Leave out use_swiglu, mlp and norm"
            )
        if self.diffusers and self.moe and self.diffusers.activation_fn != "gelu-approximate":
            raise ValueError(f"experts cannot compute {self.diffusers.activation_fn}. Leave out moe")
        return self

    def _require_divisor(self, key: str, whole_key: str) -> None:
        part, whole = getattr(self, key), getattr(self, whole_key)
        if whole % part:
            valid = either(size for size in range(1, 65) if whole % size == 0)
            raise ValueError(f"{key} ({part}) must divide {whole_key} ({whole}). Values that work: {valid}")
