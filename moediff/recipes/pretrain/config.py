"""The schema of a pre-training run."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from moediff.config.schema import RunConfig
from moediff.data.config import DataConfig, VaeConfig
from moediff.diffusion.config import FlowConfig, ObjectiveConfig, SampleConfig
from moediff.models.dit_config import DiTConfig

# It spreads ln(σ) / 4 over the periods of the DiT's sinusoids, which were chosen for timesteps up to 1000.
EDM_TIME_SCALE = 1000.0


class PretrainConfig(RunConfig):
    recipe: Literal["pretrain"] = "pretrain"
    """A DiT, dense or with experts."""
    init_from: str | None = None
    """A run, a checkpoint or an export whose weights alone start this run."""
    init_weights: Literal["ema", "live"] = "ema"
    """Which weights of `init_from`."""
    model: DiTConfig
    data: DataConfig
    vae: VaeConfig | None = None
    objective: ObjectiveConfig = FlowConfig()
    sample: SampleConfig = SampleConfig()

    @model_validator(mode="before")
    @classmethod
    def _suit_edm_to_the_dit(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        if "augment_probability" in values:
            raise ValueError(
                "augment_probability needs recipe=pixel: the DiT cannot take the label. Remove it"
            )
        objective = values.get("objective")
        if isinstance(objective, Mapping) and objective.get("kind") == "edm":
            return {**values, "objective": {"time_scale": EDM_TIME_SCALE, **objective}}
        return values

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        self.sample.check_against(self.objective, self.model.in_channels, self.model.null_label is not None)
        if self.sample.clip and self.vae:
            raise ValueError("sample.clip would cut a VAE's latents off at ±1. Remove it")
        return self
