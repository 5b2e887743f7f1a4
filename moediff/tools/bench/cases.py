"""What a benchmark is asked to measure. Nothing here needs torch, so mistakes are refused at once."""

from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

from moediff.config.layout import check_expert_parallel
from moediff.config.section import validate
from moediff.errors import UserError
from moediff.models.dit_config import DiTConfig

Target = Literal["experts", "step"]

PEERS = ("deepspeed", "scattermoe", "sonicmoe")
HEAD_DIM = 64
MAX_VALUES = 2**32  # The largest tensor of tokens or of stacked weights. Real runs stay far below it.


class Case(NamedTuple):
    model: DiTConfig
    tokens: int  # On each rank.
    skew: float
    expert_parallel: int

    @property
    def samples(self) -> int:
        return self.tokens // self.model.tokens_per_sample

    def settings(self) -> dict[str, Any]:
        assert self.model.moe is not None
        return {
            "router": self.model.moe.router,
            "experts": self.model.moe.num_experts,
            "tokens": self.tokens,
            "width": self.model.hidden_size,
            "skew": self.skew,
            "expert_parallel": self.expert_parallel,
        }


@dataclass(frozen=True)
class Sweep:
    """Every combination of these values. An empty list stands for the preset's own value."""

    target: Target
    preset: str
    tokens: list[int]
    routers: list[str]
    experts: list[int]
    widths: list[int]
    skews: list[float]
    expert_parallel: list[int]
    depth: int | None = None

    def cases(self, ranks: int) -> list[Case]:
        cases = []
        for router, experts, width in product(
            *(values or [None] for values in (self.routers, self.experts, self.widths))
        ):
            model = self._model(router, experts, width)
            assert model.moe is not None
            for tokens, skew, size in product(self.tokens, self.skews or [0.0], self.expert_parallel or [1]):
                if tokens % model.tokens_per_sample:
                    raise UserError(
                        f"--tokens {tokens} is not a multiple of a sample's {model.tokens_per_sample} tokens."
                    )
                if max(tokens, model.moe.num_experts * model.mlp_width) * model.hidden_size > MAX_VALUES:
                    raise UserError(
                        "A tensor would hold over 2³² values. Lower --tokens, --width or --experts."
                    )
                check_expert_parallel("--expert-parallel", size, ranks, model.moe.num_experts)
                cases.append(Case(model, tokens, skew, size))
        return list(dict.fromkeys(cases))

    def _model(self, router: Any, experts: Any, width: Any) -> DiTConfig:
        moe = {key: value for key, value in {"router": router, "num_experts": experts}.items() if value}
        values: dict[str, Any] = {"preset": self.preset, "moe": moe}
        if width:
            values |= {"hidden_size": width, "head_dim": HEAD_DIM, "num_heads": max(width // HEAD_DIM, 1)}
        if self.depth:
            values["depth"] = self.depth
        return validate(DiTConfig, values)
