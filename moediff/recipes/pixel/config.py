"""The schema of a pixel run."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from moediff.config.schema import RunConfig
from moediff.config.section import section_defaults
from moediff.data.config import DataConfig
from moediff.diffusion.config import DdpmConfig, EdmConfig, SampleConfig
from moediff.families.unet.config import UNetConfig

# By objective, where a new network's settings differ from those sections' own defaults.
PUBLISHED: dict[str, dict[str, dict[str, Any]]] = {
    "ddpm": {
        "objective": {"time_input": "fraction"},
        "sample": {"solver": "ddim", "spacing": "leading", "steps": 100, "clip": True},
    },
    "edm": {"objective": {}, "sample": {"solver": "heun", "steps": 18, "clip": True}},
}


class PixelConfig(RunConfig):
    """`starting_point` fills in what `model`, `objective` and `sample` leave out."""

    recipe: Literal["pixel"] = "pixel"
    """An unconditional UNet, on pixels."""
    init_from: str | None = None
    """A run, a checkpoint, an export or a diffusers pipeline to start from, with its settings."""
    init_weights: Literal["ema", "live"] | None = None
    """Which weights of `init_from`. Default: its `sample.weights`."""
    model: UNetConfig = UNetConfig()
    data: DataConfig
    augment_probability: Annotated[float, Field(ge=0, le=1)] = 0.0
    """For `edm`: the chance of each of an up-down flip, a zoom, a rotation, a stretch and a shift."""
    preview_images: Annotated[int, Field(gt=0, le=1000)] = 30
    """A preview has so many samples, and then as many real images."""
    objective: Annotated[
        DdpmConfig | EdmConfig, Field(discriminator="kind"), section_defaults({"kind": "ddpm"})
    ] = DdpmConfig()
    sample: SampleConfig = SampleConfig()

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.data.kind in ("cache", "npz"):
            raise ValueError(f"data.kind={self.data.kind} holds latents, and the pixel recipe needs images")
        return self
