"""The arguments of upstream's six model classes, with their defaults, and our `model` section for each."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from moediff.config.section import Section
from moediff.errors import UserError

EXPERT_INIT_STD = 0.006
VAE_DOWNSCALE = 8


class DenseArguments(Section):
    # Keys that upstream accepts or ships, and that change nothing.
    ignored: ClassVar[tuple[str, ...]] = ("init_MoeMLP", "use_capacity_schedule", "MoE_config")

    input_size: PositiveInt | None = None
    patch_size: PositiveInt = 2
    in_channels: PositiveInt = 4
    hidden_size: PositiveInt = 1152
    depth: PositiveInt = 28
    num_heads: PositiveInt = 16
    head_dim: PositiveInt | None = None
    mlp_ratio: PositiveFloat = 4.0
    qk_norm: bool = False
    use_swiglu: bool = False
    learn_sigma: bool = True
    num_classes: PositiveInt | None = None
    class_dropout_prob: Annotated[float, Field(ge=0, le=1)] = 0.1

    def model_section(self, image_size: int | None = None, num_classes: int | None = None) -> dict[str, Any]:
        """`image_size` and `num_classes` are the file's own, which upstream never passes to its model."""
        section = self.model_dump(include=set(DenseArguments.model_fields), exclude_none=True)
        if image_size is not None:
            if image_size % VAE_DOWNSCALE:
                raise UserError(f"image_size is {image_size}, but the VAE needs a multiple of 8.")
            size = image_size // VAE_DOWNSCALE
            if section.setdefault("input_size", size) != size:
                raise UserError(
                    f"image_size {image_size} gives latents of size {size}, but the model's input_size is "
                    f"{self.input_size}. Remove one of the two."
                )
        if num_classes is not None and section.setdefault("num_classes", num_classes) != num_classes:
            raise UserError(
                f"num_classes is {num_classes}, but the model's is {self.num_classes}. Remove one of the two."
            )
        return section | {"moe": self.moe_section()}

    def moe_section(self) -> dict[str, Any] | None:
        return None


class _Schedule(Section):
    capacity_schedule_stage_I_iters: NonNegativeInt
    capacity_schedule_stage_II_iters: PositiveInt


class _Experts(Section):
    num_experts: PositiveInt
    capacity: PositiveFloat
    n_shared_experts: NonNegativeInt
    interleave: bool

    def section(self, router: str, shared_width: int) -> dict[str, Any]:
        return {
            "router": router,
            "num_experts": self.num_experts,
            "experts_per_token": self.capacity,
            "shared_expert": self.n_shared_experts > 0,
            "shared_width": shared_width if self.n_shared_experts else None,
            "interleave": self.interleave,
        }


class _ChoosingExperts(_Experts):
    init_MoeMLP: bool = False
    capacity_schedule: _Schedule | None = None

    def section(self, router: str, shared_width: int) -> dict[str, Any]:
        section = super().section(router, shared_width)
        if schedule := self.capacity_schedule:
            section["capacity_schedule"] = {
                "start_step": schedule.capacity_schedule_stage_I_iters,
                "end_step": schedule.capacity_schedule_stage_II_iters,
            }
        return section | {"expert_init_std": EXPERT_INIT_STD if self.init_MoeMLP else None}


class _PooledExperts(_ChoosingExperts):
    # ProMoE's presets put it here, where their code never reads it.
    CapacityPred_loss_weight: NonNegativeFloat = 0.01


class TokenChoiceArguments(DenseArguments):
    ignored = ("init_MoeMLP", "use_capacity_schedule", "MoE_config.init_MoeMLP")

    MoE_config: _Experts

    def moe_section(self) -> dict[str, Any]:
        return self.MoE_config.section("token_choice", self.MoE_config.n_shared_experts * self.hidden_size)


class ExpertChoiceArguments(DenseArguments):
    ignored = ("init_MoeMLP", "use_capacity_schedule")

    MoE_config: _ChoosingExperts

    def moe_section(self) -> dict[str, Any]:
        return self.MoE_config.section("expert_choice", self.MoE_config.n_shared_experts * self.hidden_size)


class DiffMoEArguments(DenseArguments):
    ignored = ("init_MoeMLP", "use_capacity_schedule")

    MoE_config: _PooledExperts
    CapacityPred_loss_weight: NonNegativeFloat | None = None

    def moe_section(self) -> dict[str, Any]:
        weight = self.CapacityPred_loss_weight
        return self.MoE_config.section("diffmoe", 8 * self.hidden_size) | {
            "predictor_weight": self.MoE_config.CapacityPred_loss_weight if weight is None else weight
        }


class _Prototypes(Section):
    num_routed_experts: PositiveInt
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: NonNegativeInt
    interleave: bool
    init_MoeMLP: bool = False
    top_k: PositiveFloat = 1
    router_weight_mode: Literal["identity", "sigmoid", "softmax"] = "softmax"
    use_shared_expert: bool = True
    use_uncond_expert: bool = True
    routing_contrastive_lam: NonNegativeFloat = 0
    routing_contrastive_temperature: PositiveFloat = 0.1
    use_top_k_for_routing_contrastive: bool = False
    load_balance_loss_coef: NonNegativeFloat = 0
    seq_aux: bool = False

    def section(self, router: str) -> dict[str, Any]:
        return {
            "router": router,
            "num_experts": self.num_routed_experts,
            "experts_per_token": self.top_k,
            "expert_width": self.moe_intermediate_size,
            "shared_expert": self.use_shared_expert,
            "shared_width": self.shared_expert_intermediate_size if self.use_shared_expert else None,
            "unconditional_expert": self.use_uncond_expert,
            "score": self.router_weight_mode,
            "contrastive_weight": self.routing_contrastive_lam,
            "contrastive_temperature": self.routing_contrastive_temperature,
            "interleave": self.interleave,
            "expert_init_std": EXPERT_INIT_STD if self.init_MoeMLP else None,
        }


class _ChosenPrototypes(_Prototypes):
    top_k: PositiveInt = 2


class ProMoETokenChoiceArguments(DenseArguments):
    ignored = ("MoE_config.norm_topk_prob", "MoE_config.aux_loss_coef")

    MoE_config: _ChosenPrototypes

    def moe_section(self) -> dict[str, Any]:
        moe = self.MoE_config
        return moe.section("promoe_tc") | {
            "contrastive_tokens": "chosen" if moe.use_top_k_for_routing_contrastive else "best",
            "balance_weight": moe.load_balance_loss_coef,
            "balance_per_sample": moe.seq_aux,
        }


class ProMoEExpertChoiceArguments(DenseArguments):
    ignored = (
        *ProMoETokenChoiceArguments.ignored,
        "MoE_config.use_top_k_for_routing_contrastive",
        "MoE_config.load_balance_loss_coef",
        "MoE_config.seq_aux",
    )

    MoE_config: _Prototypes

    def moe_section(self) -> dict[str, Any]:
        return self.MoE_config.section("promoe_ec")


ARGUMENTS: dict[str, type[DenseArguments]] = {
    "dit": DenseArguments,
    "tcdit": TokenChoiceArguments,
    "ecdit": ExpertChoiceArguments,
    "diffmoe": DiffMoEArguments,
    "promoe_tc": ProMoETokenChoiceArguments,
    "promoe_ec": ProMoEExpertChoiceArguments,
}
