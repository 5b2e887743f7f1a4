"""The settings of the five MoE families. The defaults are those of each family's presets."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moediff.config.limits import ExpertCount, Width
from moediff.config.section import Section


class BaseMoEConfig(Section):
    uses_routing_groups: ClassVar[bool] = True
    experts_choose: ClassVar[bool] = False

    num_experts: ExpertCount = 8
    """Routed experts in a layer."""
    experts_per_token: PositiveFloat = 1
    """The k of token choice. Where experts choose, their capacity: the mean for a token."""
    expert_width: Width | None = None
    """A routed expert's hidden units. Default: the dense MLP's; 2 × hidden size in ProMoE."""
    shared_expert: bool = False
    """One more MLP that sees every token.
    It has SwiGLU with `token_choice` and `expert_choice`, and otherwise GELU.
    """
    shared_width: Width | None = None
    """The shared expert's hidden units. Default: the hidden size; 2 × that in ProMoE, 8 × in DiffMoE."""
    interleave: bool = True
    """Experts in every second block, from the second on; false for all blocks."""
    expert_init_std: PositiveFloat | None = None
    """Normal initial weights of this deviation for routed and unconditional experts, in place of Xavier."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.experts_per_token > self.num_experts:
            raise ValueError(f"experts_per_token can be at most num_experts, which is {self.num_experts}")
        if self.shared_width is not None and not self.shared_expert:
            raise ValueError("shared_width needs shared_expert: true")
        return self

    def is_settled(self, step: int | None) -> bool:
        """Whether routing has stopped depending on the step."""
        return True


class TokenChoiceConfig(BaseMoEConfig):
    router: Literal["token_choice"] = "token_choice"
    """TC-DiT."""
    experts_per_token: PositiveInt = 1
    balance_weight: NonNegativeFloat = 0.01
    """The weight of the load-balance loss."""


class CapacitySchedule(Section):
    start_step: NonNegativeInt
    """Up to this step, every expert takes every token."""
    end_step: PositiveInt
    """By this step, the capacity has fallen linearly to `experts_per_token`."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.end_step <= self.start_step:
            raise ValueError("end_step must come after start_step")
        return self


class ScheduledCapacityConfig(BaseMoEConfig):
    experts_choose: ClassVar[bool] = True

    capacity_schedule: CapacitySchedule | None = None
    """Start at full capacity, and lower it during training."""

    def is_settled(self, step: int | None) -> bool:
        return self.capacity_schedule is None or step is None or step >= self.capacity_schedule.end_step

    def capacity(self, step: int | None) -> float:
        """Experts a token, on average, after `step` updates. `None` means that training is over."""
        schedule = self.capacity_schedule
        if schedule is None or step is None or step >= schedule.end_step:
            return self.experts_per_token
        progress = max(0, step - schedule.start_step) / (schedule.end_step - schedule.start_step)
        return self.num_experts + progress * (self.experts_per_token - self.num_experts)


class ExpertChoiceConfig(ScheduledCapacityConfig):
    uses_routing_groups: ClassVar[bool] = False

    router: Literal["expert_choice"] = "expert_choice"
    """EC-DiT."""


class DiffMoEConfig(ScheduledCapacityConfig):
    router: Literal["diffmoe"] = "diffmoe"
    """DiffMoE."""
    predictor_weight: NonNegativeFloat = 1.0
    """The weight of the capacity predictor's loss."""


class ProMoEConfig(BaseMoEConfig):
    num_experts: ExpertCount = 12
    shared_expert: bool = True
    unconditional_expert: bool = True
    """Samples with the null label get an expert of their own."""
    score: Literal["identity", "sigmoid", "softmax"] = "identity"
    """What is applied to a token's cosines with the prototypes."""
    contrastive_weight: NonNegativeFloat = 1.0
    """The weight of the routing contrastive loss."""
    contrastive_temperature: PositiveFloat = 0.07
    """The temperature of that loss."""


class ProMoETokenChoiceConfig(ProMoEConfig):
    router: Literal["promoe_tc"] = "promoe_tc"
    """ProMoE."""
    experts_per_token: PositiveInt = 1
    contrastive_tokens: Literal["chosen", "best"] = "chosen"
    """An expert's mean covers all tokens that chose it, or with `best` those that put it first."""
    balance_weight: NonNegativeFloat = 0.0
    """The weight of the load-balance loss."""
    balance_per_sample: bool = False
    """Balance within each sample, not within the routing group."""


class ProMoEExpertChoiceConfig(ProMoEConfig):
    experts_choose: ClassVar[bool] = True

    router: Literal["promoe_ec"] = "promoe_ec"
    """ProMoE-EC."""


MoEConfig = Annotated[
    TokenChoiceConfig
    | ExpertChoiceConfig
    | DiffMoEConfig
    | ProMoETokenChoiceConfig
    | ProMoEExpertChoiceConfig,
    Field(discriminator="router"),
]
