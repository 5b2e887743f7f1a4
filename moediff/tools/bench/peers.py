"""Other projects' MoE layers, on a workload's tokens. Each gets our shared expert, in plain PyTorch."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from moediff.engine.zero.deepspeed_moe import deepspeed_moe
from moediff.kernels.extension import UnavailableError
from moediff.kernels.selection import require_device, require_package, require_triton, use_kernel
from moediff.kernels.weights import Weights, activation
from moediff.moe.context import RoutingContext
from moediff.moe.experts import FeedForward
from moediff.tools.bench.workloads import Contender, LayerWorkload

# (x [N, D], expert [N, K], gate [N, K], stacked weights) → [N, D]
PeerExperts = Callable[[Tensor, Tensor, Tensor, Weights], Tensor]


def peer_contender(name: str, workload: LayerWorkload) -> Contender:
    """Raises `UnavailableError` for a peer that is missing, or that cannot do this case."""
    layer: nn.Module
    if name == "deepspeed":
        layer = _DeepSpeedLayer(workload)
    else:
        experts = {"scattermoe": _scattermoe, "sonicmoe": _sonicmoe}[name](workload.device)
        if workload.layer.router.experts_choose or workload.case.expert_parallel > 1:
            raise UnavailableError("it is measured with token choice only, and without split experts")
        layer = PeerLayer(workload, experts)
    use_kernel(layer, "reference")
    tokens = workload.tokens
    return Contender(layer, lambda: layer(tokens, workload.is_null), [tokens], workload.grad, workload.dtype)


class _DeepSpeedLayer(nn.Module):
    """It has a top-k router of its own, which gets our router's weights, and no unconditional expert."""

    def __init__(self, workload: LayerWorkload) -> None:
        super().__init__()
        ours, config = workload.layer, workload.layer.config
        shape, top_k = ours.experts.shape, max(round(config.experts_per_token), 1)
        moe: Any = deepspeed_moe(
            shape.hidden_size, FeedForward(shape), config.num_experts, top_k, workload.case.expert_parallel
        )
        self.moe, self.shared = moe.to(workload.device), deepcopy(ours.shared)
        self.moe.deepspeed_moe.gate.wg.weight.detach().copy_(ours.router.weight)

    def forward(self, tokens: Tensor, is_null: Tensor) -> list[Tensor]:
        output, balance, _ = self.moe(tokens)
        return [output if self.shared is None else output + self.shared(tokens), balance]


class PeerLayer(nn.Module):
    """Our router, followed by a peer's experts. The unconditional expert is the last of their stack."""

    def __init__(self, workload: LayerWorkload, experts: PeerExperts) -> None:
        super().__init__()
        ours = workload.layer
        self.router, self.shared = ours.router, deepcopy(ours.shared)
        self.routed_samples, self.experts, self.dtype = ours.routed_samples, experts, workload.dtype
        stacks = [stack.weights for stack in (ours.experts, ours.unconditional) if stack is not None]
        self.stack = nn.ParameterList(
            None if parts[0] is None else torch.cat(parts).detach() for parts in zip(*stacks, strict=True)
        )

    def forward(self, tokens: Tensor, is_null: Tensor) -> list[Tensor]:
        routing = self.router(tokens, self.routed_samples(is_null), RoutingContext())
        choice = routing.choice
        gate = torch.where(choice.expert == choice.num_experts, 1 / choice.gate.shape[1], choice.gate)
        x = tokens.flatten(0, 1).to(self.dtype)
        output = self.experts(x, choice.expert, gate, Weights._make(self.stack).to(self.dtype))
        return [
            (output if self.shared is None else output + self.shared(x)).view(tokens.shape),
            *routing.losses.values(),
        ]


def _scattermoe(device: torch.device) -> PeerExperts:
    require_package("scattermoe", "github.com/shawntan/scattermoe")
    require_triton(device)
    from scattermoe.parallel_experts import flatten_sort_count, parallel_linear

    def experts(x: Tensor, expert: Tensor, gate: Tensor, weights: Weights) -> Tensor:
        order = flatten_sort_count(expert, len(weights.up))
        h = parallel_linear(x, weights.up.mT, expert.shape[1], *order, weights.up_bias, grouped_out=True)
        hidden = activation(h, weights.swiglu)
        return parallel_linear(
            hidden, weights.down.mT, 1, *order, weights.down_bias, gate.to(x.dtype), grouped_in=True
        )

    return experts


def _sonicmoe(device: torch.device) -> PeerExperts:
    require_package("sonicmoe", "github.com/Dao-AILab/sonic-moe")
    require_device(device, "cuda")
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional import moe_general_routing_inputs

    def experts(x: Tensor, expert: Tensor, gate: Tensor, weights: Weights) -> Tensor:
        token = torch.arange(expert.numel(), dtype=torch.int32, device=x.device) // expert.shape[1]
        output, _ = moe_general_routing_inputs(
            x, gate.flatten(), token, expert.flatten().int(),
            weights.up.permute(1, 2, 0), weights.up_bias, weights.down.permute(1, 2, 0), weights.down_bias,
            len(weights.up), torch.cuda.current_stream().cuda_stream,
            ActivationType.SWIGLU if weights.swiglu else ActivationType.GELU, concat_layout=weights.swiglu,
        )  # fmt: skip
        return output

    return experts
