"""What the built-in routers share."""

import torch
from torch import Tensor, nn

from moediff.kernels.weights import MlpShape
from moediff.moe.config import BaseMoEConfig
from moediff.moe.initializers import Initializer
from moediff.moe.routers.base import Gating, Router


class LinearRouter(Router):
    """Scores tokens against `weight` [E, D]. It is built on the meta device, without initial values."""

    def __init__(self, hidden_size: int, config: BaseMoEConfig) -> None:
        super().__init__(hidden_size, config)
        self.weight = nn.Parameter(torch.empty(config.num_experts, hidden_size))

    def initial_tensor(self, name: str, values: Initializer) -> Tensor:
        """The initial values of the parameter or buffer `name`."""
        raise NotImplementedError


class SoftmaxRouter(LinearRouter):
    """A token's gates are its softmax over the experts. The defaults are those of DiffMoE's repository."""

    def initial_tensor(self, name: str, values: Initializer) -> Tensor:
        return values.normal(0.006)

    def expert_shapes(self, dense: MlpShape) -> tuple[MlpShape, MlpShape]:
        return dense, MlpShape(self.hidden_size, self.hidden_size, swiglu=True)

    def scores(self, tokens: Tensor) -> Tensor:
        return (tokens @ self.weight.float().T).softmax(-1)

    def upcycled_gating(self) -> Gating | None:
        """The gates sum to 1 if they are normalised, or as long as every expert takes every token."""
        if self.config.gates_sum_to_one:
            return Gating()
        if self.config.capacity(0) == self.num_experts:
            exception = "in training, but not in eval mode, which has the final capacity"
            return Gating(verdict=f"{Gating().verdict} {exception}")
        return None


def tokens_per_expert(tokens: int, num_experts: int, capacity: float) -> int:
    """Rounded down as in the papers, but at least 1, so that no expert goes untrained."""
    return min(max(int(tokens / num_experts * capacity), 1), tokens)


def top_mask(scores: Tensor, count: int, dim: int) -> Tensor:
    """True at the `count` highest scores along `dim`."""
    best = scores.detach().topk(count, dim, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(dim, best, True)
