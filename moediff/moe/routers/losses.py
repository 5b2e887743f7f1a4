"""Auxiliary losses that several routers use. Masks stand in for indexing, so shapes stay static."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.moe.context import RoutingContext


def membership(expert: Tensor, num_experts: int) -> Tensor:
    """Picks [B, T, K] as ones in [B, T, E]."""
    zeros = torch.zeros(*expert.shape[:-1], num_experts, dtype=torch.float32, device=expert.device)
    return zeros.scatter_(-1, expert, 1.0)


def balance_loss(
    probabilities: Tensor, expert: Tensor, routed: Tensor, context: RoutingContext, per_sample: bool = False
) -> Tensor:
    """Σ_e (mean probability of e)·(relative load of e), which is 1 for a uniform router.

    From Switch Transformers (Fedus et al.), averaged over the routing groups.
    """
    num_experts, picks = probabilities.shape[-1], expert.shape[-1]
    share = probabilities.mean(1)
    load = membership(expert, num_experts).mean(1) * (num_experts / picks)
    both = context.sequence_mean(torch.cat([share, load], dim=1))
    if per_sample:
        share, load = both.chunk(2, dim=1)
        return context.group_mean((share * load).sum(1, keepdim=True), routed).mean()
    share, load = context.group_mean(both, routed).chunk(2, dim=1)
    return (share * load).sum(1).mean()


def contrastive_loss(prototypes: Tensor, means: Tensor, present: Tensor, temperature: float) -> Tensor:
    """ProMoE's routing contrastive loss [G]: each prototype must pick out its own tokens' mean.

    `prototypes` [E, D] are unit vectors and `means` is [G, E, D]. Experts that are not `present`
    [G, E] take no part.
    """
    logits = (F.normalize(means, dim=-1) @ prototypes.T).mT / temperature
    # Not -inf: a group with no expert at all must give 0 rather than NaN.
    logits = logits.masked_fill(~present[:, None, :], torch.finfo(logits.dtype).min)
    surprise = -logits.log_softmax(-1).diagonal(dim1=1, dim2=2)
    return torch.where(present, surprise, 0).sum(1) / present.sum(1).clamp(min=1)
