"""The keys of `model.moe`.

A config is validated before torch is imported, so the keys of the built-in routers are declared here. Each
section names its router's class, which holds everything else.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from moediff.config.dotted import name_or_class
from moediff.config.limits import ExpertCount, Width
from moediff.config.own_settings import settings_with_defaults
from moediff.config.section import Section

ROUTER_KEY, SETTINGS_KEY = "model.moe.router", "model.moe.settings"


class BaseMoEConfig(Section):
    built_in_class: ClassVar[str]  # Its path below `moediff.moe.routers`.
    uses_routing_groups: ClassVar[bool] = True

    num_experts: ExpertCount = 8
    """The number of routed experts in a layer."""
    experts_per_token: PositiveFloat = 1
    """The k of token choice. With expert choice, the capacity: the mean number of experts per token."""
    expert_width: Width | None = None
    """The hidden units of a routed expert. Default: the dense MLP's; 2 × hidden size in ProMoE."""
    shared_expert: bool = False
    """Adds an MLP that sees every token.
    It uses SwiGLU with `token_choice` and `expert_choice`, and GELU with the other built-in routers.
    """
    shared_width: Width | None = None
    """The hidden units of the shared expert.
    Default: the hidden size; 2 × that in ProMoE, 8 × in DiffMoE; the dense MLP's with your own router.
    """
    interleave: bool = True
    """If true, every second block has experts, starting with the second. If false, all blocks do."""
    expert_init_std: PositiveFloat | None = None
    """Initialises routed and unconditional experts from a normal distribution with this std, not Xavier."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.experts_per_token > self.num_experts:
            raise ValueError(f"experts_per_token can be at most num_experts, which is {self.num_experts}")
        if self.shared_width is not None and not self.shared_expert:
            raise ValueError("shared_width needs shared_expert: true")
        return self

    @property
    def class_path(self) -> str:
        return f"moediff.moe.routers.{self.built_in_class}"

    @property
    def has_unconditional_expert(self) -> bool:
        return False

    @property
    def own_classes(self) -> list[str]:
        """The paths of the user's classes that building the layer would import."""
        return []

    def with_defaults(self) -> Self:
        """With the default settings of a user's router written out. This imports the router."""
        return self

    def capacity(self, step: int | None) -> float:
        """The mean number of experts per token after `step` updates. `None` means after training."""
        return self.experts_per_token

    def is_settled(self, step: int | None) -> bool:
        """Whether routing no longer depends on the step."""
        return True


class TokenChoiceConfig(BaseMoEConfig):
    built_in_class = "token_choice.TokenChoiceRouter"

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
    capacity_schedule: CapacitySchedule | None = None
    """Starts training at full capacity, and lowers it step by step."""

    def is_settled(self, step: int | None) -> bool:
        return self.capacity_schedule is None or step is None or step >= self.capacity_schedule.end_step

    def capacity(self, step: int | None) -> float:
        schedule = self.capacity_schedule
        if schedule is None or step is None or step >= schedule.end_step:
            return self.experts_per_token
        progress = max(0, step - schedule.start_step) / (schedule.end_step - schedule.start_step)
        return self.num_experts + progress * (self.experts_per_token - self.num_experts)


class ExpertChoiceConfig(ScheduledCapacityConfig):
    built_in_class = "expert_choice.ExpertChoiceRouter"
    uses_routing_groups = False

    router: Literal["expert_choice"] = "expert_choice"
    """EC-DiT."""


class DiffMoEConfig(ScheduledCapacityConfig):
    built_in_class = "diffmoe.DiffMoERouter"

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
    """The function that turns a token's cosine similarities with the prototypes into scores."""
    contrastive_weight: NonNegativeFloat = 1.0
    """The weight of the routing contrastive loss."""
    contrastive_temperature: PositiveFloat = 0.07
    """The temperature of the routing contrastive loss."""

    @property
    def has_unconditional_expert(self) -> bool:
        return self.unconditional_expert


class ProMoETokenChoiceConfig(ProMoEConfig):
    built_in_class = "promoe.ProMoETokenChoiceRouter"

    router: Literal["promoe_tc"] = "promoe_tc"
    """ProMoE."""
    experts_per_token: PositiveInt = 1
    contrastive_tokens: Literal["chosen", "best"] = "chosen"
    """The tokens that the contrastive loss averages for an expert: all that chose it, or with `best` only
    those that ranked it first.
    """
    balance_weight: NonNegativeFloat = 0.0
    """The weight of the load-balance loss."""
    balance_per_sample: bool = False
    """Computes the load-balance loss within each sample instead of each routing group."""


class ProMoEExpertChoiceConfig(ProMoEConfig):
    built_in_class = "promoe.ProMoEExpertChoiceRouter"

    router: Literal["promoe_ec"] = "promoe_ec"
    """ProMoE-EC."""


BuiltInConfig = (
    Annotated[TokenChoiceConfig, Tag("token_choice")]
    | Annotated[ExpertChoiceConfig, Tag("expert_choice")]
    | Annotated[DiffMoEConfig, Tag("diffmoe")]
    | Annotated[ProMoETokenChoiceConfig, Tag("promoe_tc")]
    | Annotated[ProMoEExpertChoiceConfig, Tag("promoe_ec")]
)
ROUTERS: list[str] = [get_args(member)[1].tag for member in get_args(BuiltInConfig)]
OWN_ROUTER = "a router of your own"


class OwnRouterConfig(BaseMoEConfig):
    router: Annotated[str, name_or_class(*ROUTERS)]
    """The path of a subclass of `moediff.Router`, such as `my_module.MyRouter`."""
    experts_per_token: PositiveInt | PositiveFloat = 1
    unconditional_expert: bool = False
    """Samples with the null label get an expert of their own."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The keys that your router's nested class `Settings` declares."""

    def __hash__(self) -> int:
        return hash(self.router)  # pydantic would try to hash the dict.

    @property
    def class_path(self) -> str:
        return self.router

    @property
    def has_unconditional_expert(self) -> bool:
        return self.unconditional_expert

    @property
    def own_classes(self) -> list[str]:
        return [self.router]

    def with_defaults(self) -> Self:
        settings = settings_with_defaults(ROUTER_KEY, self.router, SETTINGS_KEY, self.settings)
        return self.model_copy(update={"settings": settings})


def _tag(section: Any) -> str:
    """Whatever names no built-in router goes to `OwnRouterConfig`, which explains what is wrong with it."""
    name = section.get("router") if isinstance(section, Mapping) else getattr(section, "router", None)
    return name if isinstance(name, str) and name in ROUTERS else OWN_ROUTER


MoEConfig = Annotated[BuiltInConfig | Annotated[OwnRouterConfig, Tag(OWN_ROUTER)], Discriminator(_tag)]
