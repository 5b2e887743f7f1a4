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
    SerializationInfo,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
    model_validator,
)

from moediff.config.dotted import name_or_class
from moediff.config.limits import ExpertCount, Width
from moediff.config.own_settings import settings_with_defaults
from moediff.config.section import Section, validate

ROUTER_KEY, SETTINGS_KEY = "model.moe.router", "model.moe.settings"
MlpKind = Literal["standard", "swiglu"]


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
    normalize_gates: bool = False
    """Divides a token's gates by their sum. A token that no expert takes keeps gates of zero."""
    exact_upcycling: bool | None = None
    """Shapes the layers so that an upcycled model starts with its parent's outputs. `token_choice` then
    defaults to 2 experts per token with normalised gates; other routers get the whole MLP as a shared expert.
    Default: true for a PixArt that starts from a dense one, else false.
    """

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        config = self._made_exact() if self.exact_upcycling else self
        if config.experts_per_token > config.num_experts:
            raise ValueError(f"experts_per_token can be at most num_experts, which is {config.num_experts}")
        if config.shared_width is not None and not config.shared_expert:
            raise ValueError("shared_width needs shared_expert: true")
        return config

    def _made_exact(self) -> Self:
        """With the keys that `exact_upcycling` implies, so that a run's config shows them."""
        return self if self.gates_sum_to_one else self.model_copy(update={"shared_expert": True})

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """Earlier releases lack two keys. Their runs are compared with this section when they resume."""
        keys = dump(self)
        if self.exact_upcycling is None and not info.exclude_unset:
            keys.pop("exact_upcycling", None)
            if not self.normalize_gates:
                keys.pop("normalize_gates", None)
        return keys

    @property
    def gates_sum_to_one(self) -> bool:
        """Whether every token's gates are sure to do so in a new layer, in train and in eval mode."""
        return False

    @property
    def shares_whole_mlp(self) -> bool:
        """Whether the shared expert must compute the MLP that the layer replaces, as the gates cannot."""
        return bool(self.exact_upcycling) and not self.gates_sum_to_one

    def replaces_mlp(self, block: int) -> bool:
        return block % 2 == 1 or not self.interleave

    def check_depth(self, depth: int) -> None:
        if not any(map(self.replaces_mlp, range(depth))):
            raise ValueError(
                "depth 1 has no second block to hold experts. Raise it, or set moe.interleave: false"
            )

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

    @property
    def gates_sum_to_one(self) -> bool:
        return self.normalize_gates or self.experts_per_token == self.num_experts

    def _made_exact(self) -> Self:
        given, config = self.model_fields_set, self
        if "experts_per_token" not in given:
            config = config.model_copy(update={"experts_per_token": min(2, self.num_experts)})
        if "normalize_gates" not in given:  # A single normalised gate would give the router no gradient.
            config = config.model_copy(update={"normalize_gates": config.experts_per_token > 1})
        return super(TokenChoiceConfig, config)._made_exact()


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

    @property
    def gates_sum_to_one(self) -> bool:
        return self.experts_per_token == self.num_experts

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

    @model_validator(mode="after")
    def _check_gates(self) -> Self:
        if self.normalize_gates and self.score == "identity":
            raise ValueError(
                "normalize_gates would divide by a sum of cosines, which can be zero. "
                "Set score to sigmoid or softmax"
            )
        return self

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

    @property
    def gates_sum_to_one(self) -> bool:
        takes_all = self.score == "softmax" and self.experts_per_token == self.num_experts
        return self.normalize_gates or takes_all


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


class _Holder(Section):
    moe: MoEConfig


def read_moe_section(keys: object) -> MoEConfig:
    return validate(_Holder, {"moe": keys}).moe
