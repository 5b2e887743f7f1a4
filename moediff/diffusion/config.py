"""The `objective` and `sample` sections."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from moediff.config.limits import BatchSize, ImageSide
from moediff.config.section import Section, optional_key, section_defaults
from moediff.errors import UserError, either

TimestepSampler = Literal["logit_normal", "mode", "uniform"]
SamplePrecision = Literal["fp32", "tf32", "bf16"]
Solver = Literal["euler", "heun", "sde", "ddpm", "ddim", "lcm"]
NoiseLevel = Annotated[float, Field(ge=0, le=1)]

SCHEDULE_KEYS = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule")


class BaseFlowConfig(Section):
    solvers: ClassVar[tuple[Solver, ...]] = ("euler", "heun", "sde", "lcm")  # The first is the default.
    # Beside `kind`, these keys say what the model's inputs and output mean. A guide must share them.
    defining_keys: ClassVar[tuple[str, ...]] = ()

    timestep_sampler: TimestepSampler = "logit_normal"
    """How training draws a level u between 0 and 1."""
    logit_mean: float = 0.0
    """For `logit_normal`: u = sigmoid(scale·(mean + std·n)), where n is standard normal."""
    logit_std: PositiveFloat = 1.0
    """The std of `logit_normal`."""
    sigmoid_scale: PositiveFloat = 1.0
    """The scale of `logit_normal`."""
    # Outside -1 to 2 / (π - 2) the map is not monotonic (Esser et al., section 3.1).
    mode_scale: Annotated[float, Field(ge=-1, le=1.75)] = 1.29
    """For `mode`: u = 1 − r − scale·(cos²(πr/2) − 1 + r), where r is uniform."""
    shift: PositiveFloat = 1.0
    """With a shift s, the noise level is σ = s·u / (1 + (s − 1)·u)."""
    # Like an `optional_key`, these two are stored only if they differ from their defaults.
    direction_loss: NonNegativeFloat = Field(default=0.0, exclude_if=lambda weight: weight == 0)
    """The weight of the loss `direction`: 1 − the cosine between the predicted and the true velocity.
    LightningDiT uses 1. The held-out loss leaves it out.
    """
    direction_over: Literal["channels", "sample"] = Field(
        default="channels", exclude_if=lambda over: over == "channels"
    )
    """That cosine is taken over each pixel's channels, as in LightningDiT, or over the whole sample.
    Data with one channel need `sample`.
    """

    def check_channels(self, channels: int) -> None:
        if self.direction_loss and self.direction_over == "channels" and channels == 1:
            raise ValueError(
                "The data have one channel, so the cosine of objective.direction_loss is only a sign, and "
                "has no useful gradient. Set objective.direction_over=sample"
            )


class FlowConfig(BaseFlowConfig):
    defining_keys = ("num_train_timesteps",)

    kind: Literal["flow"] = "flow"
    """Rectified flow."""
    num_train_timesteps: PositiveInt = 1000
    """The model's time input is σ multiplied by this number."""


class DiffMoEFlowConfig(BaseFlowConfig):
    kind: Literal["diffmoe_flow"] = "diffmoe_flow"
    """Rectified flow in DiffMoE's convention, where time runs from 0 at the noise to 1 at the data."""
    timestep_sampler: TimestepSampler = "uniform"


class DdpmConfig(Section):
    solvers: ClassVar[tuple[Solver, ...]] = ("ddpm", "ddim", "lcm")
    defining_keys: ClassVar[tuple[str, ...]] = (*SCHEDULE_KEYS, "prediction", "time_input")

    kind: Literal["ddpm"] = "ddpm"
    """Diffusion in discrete steps."""
    num_train_timesteps: Annotated[int, Field(ge=2, le=100_000)] = 1000
    """The length T of the chain."""
    beta_start: Annotated[float, Field(gt=0, lt=1)] = 1e-4
    """The first β of the schedule."""
    beta_end: Annotated[float, Field(gt=0, lt=1)] = 0.02
    """The last β."""
    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2"] = "linear"
    """`scaled_linear` is linear in √β, as in Stable Diffusion.
    `squaredcos_cap_v2` is diffusers' name for the cosine schedule, which ignores the first and last β.
    """
    prediction: Literal["noise", "velocity"] = "noise"
    """What the model predicts."""
    variance_loss: bool = True
    """Train the variance with the loss `vb`, if the model has output channels for it."""
    min_snr: PositiveFloat | None = None
    """Min-SNR's γ (Hang et al.). The weight is min(SNR, γ) over SNR, or over SNR + 1 for the velocity."""
    noise_offset: NonNegativeFloat = 0.0
    """The std of offset noise, which is drawn once for each sample and channel."""
    time_input: Literal["index", "fraction"] = "index"
    """For t from 1 to T, the model receives t − 1, as in diffusers, or t / T, as in DDAE."""

    def scheduler_settings(self) -> dict[str, Any]:
        """This schedule and prediction as arguments of diffusers' schedulers."""
        schedule = self.model_dump(include=set(SCHEDULE_KEYS))
        return schedule | {"prediction_type": "epsilon" if self.prediction == "noise" else "v_prediction"}

    @model_validator(mode="after")
    def _check_signal(self) -> Self:
        # The last step's signal is about exp(-Σβ / 2), and the sampler divides by it.
        total = self.num_train_timesteps * (self.beta_start + self.beta_end) / 2
        if total > 40 and self.beta_schedule != "squaredcos_cap_v2":
            raise ValueError("these betas leave no signal at the last timestep. Lower them, or the timesteps")
        return self


class EdmConfig(Section):
    solvers: ClassVar[tuple[Solver, ...]] = ("heun", "euler")
    defining_keys: ClassVar[tuple[str, ...]] = ("sigma_data", "time_scale")

    kind: Literal["edm"] = "edm"
    """Diffusion in continuous σ (Karras et al.)."""
    sigma_data: PositiveFloat = 0.5
    """The std of the data."""
    log_sigma_mean: Annotated[float, Field(ge=-10, le=10)] = -1.2
    """The mean of ln σ, which is normal in training."""
    log_sigma_std: Annotated[float, Field(gt=0, le=5)] = 1.2
    """The std of ln σ."""
    sigma_min: PositiveFloat = 0.002
    """The smallest σ of sampling, before the step to 0."""
    sigma_max: PositiveFloat = 80.0
    """The σ at which sampling starts."""
    rho: Annotated[float, Field(ge=1)] = 7.0
    """Sampling takes even steps in σ^(1/ρ)."""
    time_scale: PositiveFloat = 1.0
    """The model's time input is ln(σ) / 4 multiplied by this number."""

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
    """The solver must suit the objective. `sde` is SiT's stochastic sampler, for flows.
    Default: `euler` for flow, `ddpm` for DDPM, `heun` for EDM.
    """
    steps: Annotated[int, Field(gt=0, le=100_000)] = 50
    """The solver's steps. `heun` runs the model twice in a step."""
    guidance: float = 1.0
    """The scale w of classifier-free guidance: v = v_null + w·(v_label − v_null). 1 turns it off."""
    guidance_interval: tuple[NoiseLevel, NoiseLevel] | None = optional_key()
    """`[low, high]`: apply guidance only at these noise levels, where 0 is the data and 1 is pure noise.
    Default: at all levels.
    """
    guided_channels: PositiveInt | None = None
    """Apply guidance to this many leading channels only. DiT's published figures use 3. Default: all."""
    rescaled_patch: PositiveInt | None = optional_key()
    """After guidance, rescale each patch of this side to the norm that it has without guidance, as
    Nucleus-Image's pipeline does.
    """
    image_size: ImageSide | None = optional_key()
    """The side of an image in pixels. Default: `data.image_size`, else the model's."""
    shift: PositiveFloat | None = None
    """For flows: replaces `objective.shift` in sampling. Default: the objective's."""
    spacing: Literal["even", "leading", "trailing", "linspace"] = "even"
    """How timesteps are chosen. `leading` and `trailing` are diffusers', for the solvers `ddpm` and `ddim`.
    `linspace` is for `flow`, and is the default of diffusers' `FlowMatchEulerDiscreteScheduler`.
    """
    eta: Annotated[float, Field(ge=0, le=1)] = 0.0
    """For the solver `ddim` and the objective `edm`: how much fresh noise a step adds."""
    clip: bool = False
    """For `ddpm` and `edm`: clamp each estimate of the image to ±1, and recompute the noise from it.
    Not for latents or the `lcm` solver.
    """
    grid_steps: Annotated[int, Field(gt=0, le=100_000)] = 50
    """The number of intervals in the `lcm` solver's grid of times."""
    weights: Literal["ema", "live"] = "ema"
    """The weights that previews, the held-out loss, `moediff sample` and `moediff export` use."""
    labels: Literal["cycle", "random"] = "cycle"
    """Image i has label i mod the class count, or one drawn from the seed and i. Previews always cycle."""
    prompts: tuple[str, ...] = ()
    """For text models: the prompts of previews, and the default of `--prompt`."""
    num: PositiveInt | None = None
    """The default of `--num`."""
    batch_size: BatchSize = 128
    """The number of images that `moediff sample` generates at once."""

    @field_validator("guidance_interval", mode="before")
    @classmethod
    def _require_pair(cls, interval: Any) -> Any:
        if interval is not None and not (isinstance(interval, list | tuple) and len(interval) == 2):
            raise ValueError(f"give two noise levels, such as [0, 0.7], not {interval!r}")
        return interval

    @field_validator("guidance_interval")
    @classmethod
    def _check_interval(cls, interval: tuple[float, float] | None) -> tuple[float, float] | None:
        if interval and interval[0] >= interval[1]:
            raise ValueError(
                f"{interval[0]:g} is not below {interval[1]:g}. Give the lower noise level first"
            )
        return interval

    def require_fit(self, objective: ObjectiveConfig, channels: int, has_null_label: bool) -> None:
        """Like `check_against`, but raises a `UserError`, for callers outside a pydantic validator."""
        try:
            self.check_against(objective, channels, has_null_label)
        except ValueError as error:
            raise UserError(f"{error}.") from None

    def check_against(self, objective: ObjectiveConfig, channels: int, has_null_label: bool) -> None:
        """Raises a `ValueError` if such a model cannot have this objective, or be sampled in this way."""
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
            raise ValueError("The lcm solver uses the grid that it was distilled on. Remove the shift")
        if self.solver == "lcm" and self.clip:
            raise ValueError("The lcm solver does not clip. Set sample.clip to false")
        if self.solver == "sde" and self.spacing != "even":
            raise ValueError(f"The sde solver takes even steps. Set the spacing to even, not {self.spacing}")
        if self.solver == "sde" and self.steps < 2:
            raise ValueError("The sde solver samples in 2 steps or more, not 1")
        if self.eta and self.solver != "ddim" and not isinstance(objective, EdmConfig):
            raise ValueError(
                f"eta is for the ddim solver and for objective.kind=edm. Set it to 0, not {self.eta}"
            )
        if isinstance(objective, BaseFlowConfig):
            objective.check_channels(channels)
            if self.clip:
                raise ValueError(f"sample.clip is for ddpm and edm, not for {objective.kind}. Remove it")
        elif self.shift is not None:
            raise ValueError(
                f"A sampling shift is for flow, not for objective.kind={objective.kind}. Remove it"
            )
        if self.spacing == "linspace" and not isinstance(objective, FlowConfig):
            raise ValueError(f"The spacing linspace is for flow, not for objective.kind={objective.kind}")
        if self.rescaled_patch and self.guided_channels:
            raise ValueError("Rescaled guidance applies to all channels. Remove guided_channels")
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
