"""The schemas of `pretrain`, `pixart` and `pixel`: `denoise` with one family's keys and defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from moediff.config.section import section_defaults
from moediff.data.config import DataConfig, TextEncoderConfig, VaeConfig
from moediff.diffusion.config import DdpmConfig, EdmConfig, FlowConfig, ObjectiveConfig, SampleConfig
from moediff.families.pixart.config import PixArtModelConfig
from moediff.families.unet.config import UNetConfig
from moediff.models.dit_config import DiTConfig
from moediff.recipes.config import BuiltInConfig, Probability, TrainingMethods


class PretrainConfig(TrainingMethods, BuiltInConfig):
    """Here `init_from` gives only weights. A config with `init_from` and no `model` is read as `denoise`."""

    family: ClassVar[str] = "dit"
    takes_weights_alone: ClassVar[bool] = True

    recipe: Literal["pretrain"] = "pretrain"
    """A DiT, dense or with experts."""
    init_weights: Literal["ema", "live"] = "ema"
    """Which weights of `init_from` to start from."""
    model: DiTConfig
    data: DataConfig
    vae: VaeConfig | None = None
    objective: ObjectiveConfig = FlowConfig()
    sample: SampleConfig = SampleConfig()

    @model_validator(mode="before")
    @classmethod
    def _refuse_augmentation(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and "augment_probability" in values:
            raise ValueError(
                "augment_probability needs recipe=pixel: the DiT cannot take the label. Remove it"
            )
        return values

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        self.sample.check_against(self.objective, self.model.in_channels, self.model.null_label is not None)
        if self.sample.clip and self.vae:
            raise ValueError("sample.clip would cut a VAE's latents off at ±1. Remove it")
        return self


class PixArtConfig(TrainingMethods, BuiltInConfig):
    family: ClassVar[str] = "pixart"

    recipe: Literal["pixart"] = "pixart"
    """All weights of a PixArt."""
    model: PixArtModelConfig = PixArtModelConfig()
    data: DataConfig
    prompt_dropout: Probability = 0.1
    """How often a sample gets the empty caption or the null label."""
    vae: VaeConfig | None = None
    text_encoder: TextEncoderConfig = TextEncoderConfig()
    objective: Annotated[ObjectiveConfig, section_defaults({"kind": "ddpm"})] = DdpmConfig()
    sample: SampleConfig = SampleConfig()


class PixelConfig(BuiltInConfig):
    family: ClassVar[str] = "unet"
    resumes_own_settings: ClassVar[bool] = True

    recipe: Literal["pixel"] = "pixel"
    """An unconditional UNet, on pixels."""
    model: UNetConfig = UNetConfig()
    data: DataConfig
    augment_probability: Probability = 0.0
    """For `edm`: the probability of each augmentation (vertical flip, zoom, rotation, stretch and shift)."""
    preview_images: Annotated[int, Field(gt=0, le=1000)] = 30
    """A preview has this many samples, and then as many real images."""
    objective: Annotated[
        DdpmConfig | EdmConfig, Field(discriminator="kind"), section_defaults({"kind": "ddpm"})
    ] = DdpmConfig()
    sample: SampleConfig = SampleConfig()

    def network_arguments(self) -> dict[str, Any]:
        from moediff.diffusion.augmentation import LABEL_SIZE  # A schema must import without torch.

        return {"label_size": LABEL_SIZE} if self.augment_probability else {}

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.data.gives_latents and self.data.kind != "synthetic":
            raise ValueError(f"data.kind={self.data.kind} holds latents, and the pixel recipe needs images")
        return self
