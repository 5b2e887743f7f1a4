"""The `objective` and `sample` sections."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from moediff.config.section import Section, section_defaults
from moediff.errors import UserError, either

TimestepSampler = Literal["logit_normal", "mode", "uniform"]
Solver = Literal["euler", "heun", "ddpm", "ddim", "lcm"]


class BaseFlowConfig(Section):
    solvers: ClassVar[tuple[Solver, ...]] = ("euler", "heun", "lcm")  # The first is the default.

    timestep_sampler: TimestepSampler = "logit_normal"
    logit_mean: float = 0.0
    logit_std: PositiveFloat = 1.0
    sigmoid_scale: PositiveFloat = 1.0
    # Outside -1 to 2 / (π - 2) the map is not monotonic (Esser et al., section 3.1).
    mode_scale: Annotated[float, Field(ge=-1, le=1.75)] = 1.29
    shift: PositiveFloat = 1.0


class FlowConfig(BaseFlowConfig):
    kind: Literal["flow"] = "flow"
    num_train_timesteps: PositiveInt = 1000


class DiffMoEFlowConfig(BaseFlowConfig):
    kind: Literal["diffmoe_flow"] = "diffmoe_flow"
    timestep_sampler: TimestepSampler = "uniform"


class DdpmConfig(Section):
    solvers: ClassVar[tuple[Solver, ...]] = ("ddpm", "ddim", "lcm")

    kind: Literal["ddpm"] = "ddpm"
    num_train_timesteps: Annotated[int, Field(ge=2, le=100_000)] = 1000
    beta_start: Annotated[float, Field(gt=0, lt=1)] = 1e-4
    beta_end: Annotated[float, Field(gt=0, lt=1)] = 0.02
    beta_schedule: Literal["linear", "scaled_linear"] = "linear"
    prediction: Literal["noise", "velocity"] = "noise"
    variance_loss: bool = True
    min_snr: PositiveFloat | None = None
    noise_offset: NonNegativeFloat = 0.0
    time_input: Literal["index", "fraction"] = "index"

    def scheduler_settings(self) -> dict[str, Any]:
        """What diffusers' schedulers call this schedule and prediction."""
        schedule = self.model_dump(include={"num_train_timesteps", "beta_start", "beta_end", "beta_schedule"})
        return schedule | {"prediction_type": "epsilon" if self.prediction == "noise" else "v_prediction"}

    @model_validator(mode="after")
    def _check_signal(self) -> Self:
        # The last step's signal is about exp(-Σβ / 2), and the sampler divides by it.
        if self.num_train_timesteps * (self.beta_start + self.beta_end) / 2 > 40:
            raise ValueError("these betas leave no signal at the last timestep. Lower them, or the timesteps")
        return self


class EdmConfig(Section):
    solvers: ClassVar[tuple[Solver, ...]] = ("heun", "euler")

    kind: Literal["edm"] = "edm"
    sigma_data: PositiveFloat = 0.5
    log_sigma_mean: Annotated[float, Field(ge=-10, le=10)] = -1.2
    log_sigma_std: Annotated[float, Field(gt=0, le=5)] = 1.2
    sigma_min: PositiveFloat = 0.002
    sigma_max: PositiveFloat = 80.0
    rho: Annotated[float, Field(ge=1)] = 7.0
    time_scale: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.sigma_min >= self.sigma_max:
            raise ValueError(f"sigma_min ({self.sigma_min}) must lie below sigma_max ({self.sigma_max})")
        return self


ObjectiveConfig = Annotated[
    FlowConfig | DiffMoEFlowConfig | DdpmConfig | EdmConfig,
    Field(discriminator="kind"),
    section_defaults({"kind": "flow"}),
]


class SampleConfig(Section):
    solver: Solver | None = None
    steps: Annotated[int, Field(gt=0, le=100_000)] = 50
    guidance: float = 1.0
    guided_channels: PositiveInt | None = None
    shift: PositiveFloat | None = None
    spacing: Literal["even", "leading", "trailing"] = "even"
    eta: Annotated[float, Field(ge=0, le=1)] = 0.0
    clip: bool = False
    grid_steps: Annotated[int, Field(gt=0, le=100_000)] = 50
    weights: Literal["ema", "live"] = "ema"
    labels: Literal["cycle", "random"] = "cycle"
    prompts: tuple[str, ...] = ()
    num: PositiveInt | None = None
    batch_size: PositiveInt = 128

    def require_fit(self, objective: ObjectiveConfig, channels: int, has_null_label: bool) -> None:
        """`check_against`, for use outside a validator."""
        try:
            self.check_against(objective, channels, has_null_label)
        except ValueError as error:
            raise UserError(f"{error}.") from None

    def check_against(self, objective: ObjectiveConfig, channels: int, has_null_label: bool) -> None:
        """Raises a `ValueError` if such a model cannot be sampled in this way."""
        if self.solver not in (None, *objective.solvers):
            raise ValueError(
                f"The solver {self.solver} does not suit objective.kind={objective.kind}. "
                f"Use {either(objective.solvers)}"
            )
        if self.guidance != 1 and not has_null_label:
            raise ValueError(
                f"Guidance {self.guidance} needs a null label, and with model.class_dropout_prob 0 "
                "the model has none. Set the guidance to 1"
            )
        if (self.guided_channels or 0) > channels:
            raise ValueError(
                f"The model has {channels} channel(s), so {self.guided_channels} cannot be guided"
            )
        if self.solver == "lcm" and self.steps > self.grid_steps:
            raise ValueError(f"The lcm solver takes at most the {self.grid_steps} steps of its grid")
        if self.solver == "lcm" and self.shift is not None:
            raise ValueError("The lcm solver keeps to the grid that it was distilled on. Remove the shift")
        if self.solver == "lcm" and self.clip:
            raise ValueError("The lcm solver does not clip. Set sample.clip to false")
        if self.eta and self.solver != "ddim" and not isinstance(objective, EdmConfig):
            raise ValueError(
                f"eta is for the ddim solver and for objective.kind=edm. Set it to 0, not {self.eta}"
            )
        if isinstance(objective, BaseFlowConfig):
            if self.clip:
                raise ValueError(f"sample.clip is for ddpm and edm, not for {objective.kind}. Remove it")
        elif self.shift is not None:
            raise ValueError(
                f"A sampling shift is for flow, not for objective.kind={objective.kind}. Remove it"
            )
        if isinstance(objective, EdmConfig) and self.steps < 2:
            raise ValueError("EDM samples in 2 steps or more, not 1")
        if isinstance(objective, DdpmConfig):
            if self.solver == "lcm":
                if objective.num_train_timesteps % self.grid_steps:
                    raise ValueError(
                        f"A grid of {self.grid_steps} steps does not divide the "
                        f"{objective.num_train_timesteps} timesteps"
                    )
            elif not 2 <= self.steps <= objective.num_train_timesteps:
                raise ValueError(
                    f"DDPM samples in 2 to {objective.num_train_timesteps} steps, not {self.steps}"
                )
