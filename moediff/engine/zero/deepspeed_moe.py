"""DeepSpeed's own MoE layer. It is a baseline for the benchmark, and never trains."""

from torch import nn

from moediff.engine.zero import internals


def deepspeed_moe(hidden_size: int, expert: nn.Module, num_experts: int, top_k: int, ranks: int) -> nn.Module:
    """Copies of `expert` over `ranks` ranks, behind DeepSpeed's router. Like ours, it drops no token."""
    internals.create_expert_groups(ranks)
    layer = internals.MoE(hidden_size, expert, num_experts, ranks, top_k, drop_tokens=False, use_rts=False)
    layer.set_deepspeed_parallelism()
    return layer
