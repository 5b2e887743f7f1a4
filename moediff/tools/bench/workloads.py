"""An MoE layer or a whole model on random weights and inputs, ready to run forward and backward."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moediff.distributed.cluster import Cluster, neighbours
from moediff.kernels.selection import use_kernel
from moediff.models.dit import DiT, meta_model
from moediff.models.dit_config import DiTConfig
from moediff.moe.context import RoutingContext
from moediff.moe.layer import moe_layers
from moediff.tools.bench.cases import Case
from moediff.tools.bench.floor import Floor

NULL_LABEL_EVERY = 10
WEIGHT_STD = 0.02


@dataclass
class Contender:
    """One way to do a workload's job. `compute` returns the output, then any auxiliary losses."""

    module: nn.Module
    compute: Callable[[], list[Tensor]]
    inputs: list[Tensor]  # The tensors that need a gradient, other than the weights.
    grad: Tensor  # The gradient of the output.
    dtype: torch.dtype

    def forward(self) -> list[Tensor]:
        with torch.autocast(self.grad.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.compute()

    def run(self) -> tuple[Tensor, ...]:
        output, *losses = self.forward()
        weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        grads = [self.grad.to(output.dtype), *map(torch.ones_like, losses)]
        return torch.autograd.grad([output, *losses], [*self.inputs, *weights], grads, allow_unused=True)


class Workload:
    """The backends take turns on one module, so that they need the memory of one."""

    def __init__(self, case: Case, cluster: Cluster, dtype: torch.dtype) -> None:
        self.case, self.device, self.dtype = case, cluster.device, dtype
        self.random = torch.Generator(cluster.device).manual_seed(1 + cluster.rank)
        self.is_null = (
            torch.arange(case.samples, device=self.device) % NULL_LABEL_EVERY == NULL_LABEL_EVERY // 2
        )

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.random, device=self.device)

    def fill(self, module: nn.Module) -> None:
        """Move this rank's share of `module` off the meta device, and give all ranks the same weights."""
        if (group := neighbours(self.case.expert_parallel)) is not None:
            for layer in moe_layers(module):
                layer.split_experts(group)
        module.to_empty(device=self.device)
        random = torch.Generator(self.device).manual_seed(0)
        for weight in module.parameters():
            weight.detach().normal_(0, WEIGHT_STD, generator=random)
        for buffer in module.buffers():
            buffer.zero_()

    def floor_of(self, module: nn.Module) -> Floor:
        null_tokens = int(self.is_null.sum()) * self.case.model.tokens_per_sample
        return Floor(
            module, self.case.tokens, null_tokens, torch.empty(0, device=self.device, dtype=self.dtype)
        )


class LayerWorkload(Workload):
    """One MoE layer, with its router and auxiliary losses."""

    def __init__(self, case: Case, cluster: Cluster, dtype: torch.dtype) -> None:
        super().__init__(case, cluster, dtype)
        self.layer = moe_layers(meta_model(case.model))[0]
        self.fill(self.layer)
        shape = case.samples, case.model.tokens_per_sample, case.model.hidden_size
        self.tokens = (self.normal(*shape) + self._pull_to_experts(shape)).requires_grad_()
        self.grad = self.normal(*shape).to(dtype)

    def contender(self, kernel: str) -> Contender:
        def compute() -> list[Tensor]:
            use_kernel(self.layer, kernel)
            output = self.layer(self.tokens, self.is_null, RoutingContext())
            return [output.tokens, *output.losses.values()]

        return Contender(self.layer, compute, [self.tokens], self.grad, self.dtype)

    def imbalance(self) -> float:
        """The busiest routed expert's rows, divided by the mean."""
        layer = self.layer
        choice = layer.router(self.tokens, layer.routed_samples(self.is_null), RoutingContext()).choice
        loads = choice.load()
        return (loads.max() / loads.mean()).item()

    def _pull_to_experts(self, shape: tuple[int, int, int]) -> Tensor:
        """Each token leans towards one expert. Expert number n is drawn in proportion to n^-skew."""
        directions = nn.functional.normalize(self.layer.router.get_parameter("weight").detach(), dim=1)
        popularity = torch.arange(1, len(directions) + 1, device=self.device) ** -float(self.case.skew)
        favourite = torch.multinomial(popularity, self.case.tokens, replacement=True, generator=self.random)
        return math.sqrt(shape[2]) / 2 * directions[favourite].view(shape)


class StepWorkload(Workload):
    """The whole model and its loss, with no optimizer and no ZeRO."""

    def __init__(self, case: Case, cluster: Cluster, dtype: torch.dtype, compiled: bool) -> None:
        super().__init__(case, cluster, dtype)
        self.compiled = compiled
        self.model = self.build(case.model)
        self.data, self.noise = self.normal(2, case.samples, *case.model.sample_shape)
        self.timesteps = torch.linspace(0, 1000, case.samples, device=self.device)
        labels = torch.arange(case.samples, device=self.device) % case.model.num_classes
        self.labels = torch.where(self.is_null, case.model.num_classes, labels)

    def build(self, config: DiTConfig) -> DiT:
        model = meta_model(config)
        self.fill(model)
        return model

    def contender(self, kernel: str, model: DiT | None = None) -> Contender:
        """The `reference` backend is the plain PyTorch baseline, so it is never compiled."""
        own = model or self.model

        def compute() -> list[Tensor]:
            use_kernel(own, kernel)
            own.compile_blocks(self.compiled and kernel != "reference")
            output = own(self.noise, self.timesteps, self.labels)
            return [
                nn.functional.mse_loss(output.sample[:, : self.data.shape[1]], self.data),
                *output.losses.values(),
            ]

        return Contender(own, compute, [], torch.ones((), device=self.device), self.dtype)
