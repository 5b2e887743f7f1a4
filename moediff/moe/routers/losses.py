"""The load-balance loss. It uses masks instead of indexing, so that all shapes are static."""

import torch
from torch import Tensor

from moediff.moe.context import RoutingContext


def membership(expert: Tensor, num_experts: int) -> Tensor:
    """From the chosen experts [B, T, K] to a mask of zeros and ones [B, T, E]."""
    zeros = torch.zeros(*expert.shape[:-1], num_experts, dtype=torch.float32, device=expert.device)
    return zeros.scatter_(-1, expert, 1.0)


def balance_terms(probabilities: Tensor, expert: Tensor) -> Tensor:
    """[B, 2E]: in each sample, the experts' mean probabilities and then their relative loads."""
    num_experts, picks = probabilities.shape[-1], expert.shape[-1]
    load = membership(expert, num_experts).mean(1) * (num_experts / picks)
    return torch.cat([probabilities.mean(1), load], dim=1)


def balance_loss(terms: Tensor, routed: Tensor, context: RoutingContext, per_sample: bool = False) -> Tensor:
    """Σ_e (mean probability of e)·(relative load of e), which is 1 for a uniform router.

    From Switch Transformers (Fedus et al.). It is averaged over the routing groups, and summed over the
    layers of `terms` [B, L, 2E].
    """
    terms = context.sequence_mean(terms)
    if per_sample:
        share, load = terms.chunk(2, dim=2)
        return context.group_mean((share * load).sum(2), routed).sum(1).mean()
    share, load = context.group_mean(terms.flatten(1), routed).unflatten(1, terms.shape[1:]).chunk(2, dim=2)
    return (share * load).sum((1, 2)).mean()
