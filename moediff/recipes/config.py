"""The config keys that the built-in recipes share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from moediff.config.schema import RunConfig
from moediff.config.section import Section, optional_key
from moediff.data.config import DataConfig, TextEncoderConfig, VaeConfig
from moediff.diffusion.config import SampleConfig
from moediff.kernels.names import KernelName
from moediff.recipes.method_config import RepaConfig, TreadConfig

Probability = Annotated[float, Field(ge=0, le=1)]


class ExtraLossConfig(Section):
    name: Annotated[str, Field(min_length=1)]
    """The path of a subclass of `moediff.ExtraLoss`."""
    weight: float = 1.0
    """The loss is multiplied by this."""
    blocks: tuple[NonNegativeInt, ...] = ()
    """The blocks whose outputs the loss gets, counted from 0."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The keys that the loss's `Settings` declares. Default: those of `Settings`."""


class BuiltInConfig(RunConfig):
    takes_weights_alone: ClassVar[bool] = False  # Whether `init_from` gives only weights, and no settings.
    # Whether a resumed run inherits from its own checkpoint, even while `init_from` can be opened.
    resumes_own_settings: ClassVar[bool] = False

    init_from: str | None = None
    """A run, a checkpoint, an export or a diffusers pipeline to start from, as a folder or as
    `org/name[@revision]` on Hugging Face. Where the recipe has a `base`, this is another way to name it.
    For `lora` and `lcm_lora` it may be an adapter to train further: a folder or file of peft, diffusers or
    kohya's trainer, or, beside `base.path`, a LoRA run.
    """
    init_weights: Literal["ema", "live"] | None = None
    """Which weights of `init_from` to start from. Default: its `sample.weights`."""
    extra_losses: dict[Annotated[str, Field(pattern=r"^\w+$")], ExtraLossConfig] = Field(default_factory=dict)

    def network_arguments(self) -> dict[str, Any]:
        """The arguments of a new network that follow from keys outside `model`."""
        return {}


class TrainingMethods(Section):
    """The sections of the recipes that train all weights of a transformer on the denoising loss."""

    repa: RepaConfig | None = optional_key()
    """Aligns one block's tokens with a frozen DINOv2's. `repa: {}` takes the defaults."""
    tread: TreadConfig | None = optional_key()
    """Lets some tokens skip the middle blocks of a DiT in training. `tread: {}` takes the defaults."""


class BaseModelConfig(Section):
    path: Annotated[str, Field(min_length=1)]
    """A run, a checkpoint, an export, a snapshot, or a diffusers pipeline, as a folder or as
    `org/name[@revision]` on Hugging Face. For LCM it is the teacher.
    """
    weights: Literal["ema", "live"] | None = None
    """Which weights of the base to use. Default: its `sample.weights`."""
    checksum: str | None = None
    """Checksum of all its weights in fp32. A base with a different one is refused. Default: filled in."""
    kernel: KernelName = "auto"
    """The kernel backend, if the base is one of moediff's own models."""
    dtype: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which the frozen base, or an LCM's teacher, holds its linear layers, convolutions and
    experts. `bf16` halves their memory, and needs `train.precision` to be `bf16` or `auto`.
    """


class FromBaseConfig(BuiltInConfig):
    """The keys that LCM, LoRA and conditional LoRA share.

    Keys that `vae`, `text_encoder`, `objective` and `sample` leave out are inherited from the base.
    """

    base: BaseModelConfig
    data: DataConfig
    prompt_dropout: Probability = 0.0
    """How often a sample gets the empty caption or the null label."""
    vae: VaeConfig | None = None
    text_encoder: TextEncoderConfig | None = None
    objective: Any = None  # Its schema is known once the base is open.
    """Keys of the base's kind of objective, which replace its values. Default: the base's."""
    sample: SampleConfig = SampleConfig()

    @property
    def has_bf16_base(self) -> bool:
        return self.base.dtype == "bf16"

    @model_validator(mode="after")
    def _check_base_dtype(self) -> Self:
        if self.has_bf16_base and self.train.precision not in ("auto", "bf16"):
            raise ValueError(
                f"a base in bf16 cannot compute in {self.train.precision}. "
                "Set train.precision=bf16, or base.dtype=fp32"
            )
        return self
