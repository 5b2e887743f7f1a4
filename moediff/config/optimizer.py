"""The `optimizer` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moediff.config.dotted import is_dotted, name_or_class
from moediff.config.section import Fraction, Section

# The defaults of optimizers whose authors advise other values than AdamW's.
OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "muon": {"betas": (0.9, 0.95), "momentum": 0.95},
    "lion": {"betas": (0.9, 0.99)},
    "came": {"betas": (0.9, 0.999, 0.9999), "eps": (1e-30, 1e-16)},
}
# The schedules whose shape is stretched over the run.
CURVES = ("cosine", "cosine_to_constant", "cosine_with_restarts", "linear", "polynomial")


class OptimizerConfig(Section):
    name: Annotated[str, name_or_class("adamw", "sgd", "muon", "lion", "came")] = "adamw"
    """The optimizer."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of an optimizer that is named by its class."""
    elementwise: bool = False
    """Declares that such a class updates each element independently, which ZeRO's sharding requires."""
    betas: tuple[Fraction, ...] = (0.9, 0.999)
    """For `adamw`, `lion`, `came` and the AdamW part of `muon`: the decay of each moment."""
    eps: PositiveFloat | tuple[PositiveFloat, PositiveFloat] = 1e-8
    """One value for `adamw` and `muon`, and two for `came`."""
    momentum: Fraction = 0.0
    """The momentum of `sgd`, and of the matrices under `muon`."""
    no_muon: tuple[str, ...] = ()
    """For `muon`: patterns for the names of matrices that are left to AdamW."""
    max_grad_norm: NonNegativeFloat = 0.5
    """Clips the global gradient norm; 0 for no clipping."""

    weight_decay: NonNegativeFloat = 0.0
    """Applies to all trained tensors, except those that `decay_norms` and `no_decay` exempt."""
    decay_norms: bool = True
    """Whether weight decay applies to normalisation layers."""
    no_decay: tuple[str, ...] = ()
    """Patterns for the names of tensors that get no weight decay."""
    lr_scales: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """Maps patterns for tensors' names to factors of the learning rate."""

    lr: NonNegativeFloat = 1e-4
    """The peak learning rate, before `lr_scaling`."""
    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    """Scale the learning rates by the global batch size over `lr_batch_size`, or by its square root."""
    lr_batch_size: PositiveInt = 256
    """The global batch at which `lr_scaling` changes nothing."""
    warmup_steps: NonNegativeInt = 0
    """The steps over which the learning rate rises linearly to its peak."""
    warmup_epochs: NonNegativeInt | None = None
    """The warm-up's length in epochs, in place of `warmup_steps`. The rate then rises once an epoch."""
    warmup_start: Fraction = 0.001
    """The learning rate at the start of the warm-up, as a fraction of the peak."""
    schedule: Annotated[str, name_or_class("constant", *CURVES, "multistep")] = "constant"
    """How the learning rate changes after the warm-up."""
    schedule_arguments: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of a schedule that is named by its class."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate that the schedule decays to. Not for `constant`, `cosine_to_constant` or a class."""
    decay_step: PositiveInt = 1
    """Steps for which a cosine, `linear` or `polynomial` keeps each rate."""
    power: PositiveFloat = 1.0
    """The exponent of `polynomial`."""
    cycles: PositiveInt = 1
    """How often `cosine_with_restarts` falls from the peak."""
    milestones: tuple[PositiveInt, ...] = ()
    """The steps at which `multistep` lowers the rate. It needs at least one."""
    gamma: PositiveFloat = 0.1
    """The factor of `multistep` at each milestone."""

    def batch_factor(self, global_batch: int) -> float:
        """What `lr_scaling` multiplies the rates by."""
        return (global_batch / self.lr_batch_size) ** {"none": 0, "sqrt": 0.5, "linear": 1}[self.lr_scaling]

    @model_validator(mode="before")
    @classmethod
    def _fill_in_own_defaults(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {**OWN_DEFAULTS.get(str(values.get("name")), {}), **values}

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        betas, epsilons = (3, 2) if self.name == "came" else (2, 1)
        if is_dotted(self.name):
            self._refuse(("betas", "eps", "momentum"), "a class takes its own under optimizer.arguments")
            if taken := {"params", "lr", "weight_decay"} & self.arguments.keys():
                raise ValueError(f"arguments cannot hold {min(taken)}, which this section's own keys set")
        elif len(self.betas) != betas or isinstance(self.eps, tuple) != (epsilons == 2):
            raise ValueError(
                f"{self.name} takes {betas} betas and {epsilons} eps. Leave them out to get its defaults"
            )
        else:
            self._refuse(("arguments", "elementwise"), "it is for an optimizer named by its class's path")
        if self.name != "muon":
            self._refuse(("no_muon",), "it is for muon")
        if self.name not in ("sgd", "muon"):
            self._refuse(("momentum",), f"it is for sgd and muon, and {self.name} takes betas")
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.warmup_steps and self.warmup_epochs:
            raise ValueError("give warmup_steps or warmup_epochs, not both")
        if self.schedule == "multistep" and not self.milestones:
            raise ValueError("the multistep schedule needs milestones, such as [1000, 2000]")
        if self.schedule != "multistep":
            self._refuse(("milestones", "gamma"), "it is for schedule: multistep")
        if self.schedule != "polynomial":
            self._refuse(("power",), "it is for schedule: polynomial")
        if self.schedule != "cosine_with_restarts":
            self._refuse(("cycles",), "it is for schedule: cosine_with_restarts")
        if self.schedule not in CURVES:
            self._refuse(("decay_step",), "it is for the cosine, linear and polynomial schedules")
        if self.schedule in ("constant", "cosine_to_constant") or is_dotted(self.schedule):
            self._refuse(("min_lr",), f"the schedule {self.schedule} does not read it")
        if not is_dotted(self.schedule):
            self._refuse(("schedule_arguments",), "it is for a schedule named by its class's path")
        return self

    def _refuse(self, keys: tuple[str, ...], reason: str) -> None:
        """Refuse those of `keys` that differ from their defaults.

        Being present is not enough, since a run's config.yaml lists every key.
        """
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True):
                raise ValueError(f"{key} would have no effect: {reason}")
