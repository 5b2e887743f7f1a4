"""ProMoE (Wei et al.): tokens go to the experts whose prototypes they resemble."""

from typing import Any

import torch
from torch import Tensor

from moediff.kernels.autograd import first_order
from moediff.moe.config import ProMoEConfig, ProMoEExpertChoiceConfig, ProMoETokenChoiceConfig
from moediff.moe.context import RoutingContext
from moediff.moe.routers.base import (
    LossTerms,
    Router,
    Routing,
    expert_choice,
    token_choice,
    tokens_per_expert,
    top_mask,
)
from moediff.moe.routers.losses import balance_loss, balance_terms, contrastive_loss, membership


def _length(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp(min=1e-12)


class _Cosine(torch.autograd.Function):
    """Of tokens [N, D] with unit prototypes [E, D]. Autograd's backward takes more passes over them."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, prototypes: Tensor) -> Tensor:
        length = _length(tokens)
        cosine = tokens.mm(prototypes.t()).div_(length)
        ctx.save_for_backward(tokens, prototypes, length, cosine)
        return cosine

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        tokens, prototypes, length, cosine = ctx.saved_tensors
        d_product = grad / length
        stretch = (d_product * cosine).sum(1, keepdim=True) / length
        return d_product.mm(prototypes).addcmul_(tokens, stretch, value=-1), d_product.t().mm(tokens)


class PrototypeRouter(Router):
    """`weight` holds one prototype for each routed expert."""

    config: ProMoEConfig

    def __init__(self, hidden_size: int, config: ProMoEConfig) -> None:
        super().__init__(hidden_size, config.num_experts)
        self.config = config

    def unit_prototypes(self) -> Tensor:
        weight = self.weight.float()
        return weight / _length(weight)

    def cosines(self, tokens: Tensor, prototypes: Tensor) -> Tensor:
        return _Cosine.apply(tokens.flatten(0, 1), prototypes).unflatten(0, tokens.shape[:2])

    def scores(self, cosine: Tensor, softmax_dim: int) -> Tensor:
        if self.config.score == "softmax":
            return cosine.softmax(softmax_dim)
        return cosine.sigmoid() if self.config.score == "sigmoid" else cosine

    def contrast(self, prototypes: Tensor, means: Tensor, present: Tensor) -> Tensor:
        loss = contrastive_loss(prototypes, means, present, self.config.contrastive_temperature)
        return self.config.contrastive_weight * loss


class ProMoETokenChoiceRouter(PrototypeRouter):
    config: ProMoETokenChoiceConfig

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        config, prototypes = self.config, self.unit_prototypes()
        scores = self.scores(self.cosines(tokens, prototypes), softmax_dim=-1)
        gate, expert = scores.topk(config.experts_per_token)
        terms = {}
        if self.training and config.contrastive_weight:
            picks = expert if config.contrastive_tokens == "chosen" else expert[..., :1]
            member = (membership(picks, self.num_experts) * routed.view(-1, 1, 1)).mT
            sums = torch.cat([member.bmm(tokens), member.sum(2, keepdim=True)], dim=2)
            terms = {"prototypes": prototypes, "sums": context.own_group_sum(sums)}
        if self.training and config.balance_weight:
            terms["balance"] = balance_terms(
                scores if config.score == "softmax" else scores.softmax(-1), expert
            )
        return Routing(token_choice(gate, expert, routed, self.num_experts), {}, loss_terms=terms)

    def group_losses(self, terms: LossTerms, routed: Tensor, context: RoutingContext) -> dict[str, Tensor]:
        config, losses = self.config, {}
        if config.contrastive_weight:
            sums = context.sequence_sum(context.ranks_sum(terms["sums"]))
            counts = sums[..., -1].detach()
            means = sums[..., :-1] / counts.clamp(min=1)[..., None]
            losses["contrastive"] = self.contrast(terms["prototypes"], means, counts > 0).sum(1).mean()
        if config.balance_weight:
            balance = balance_loss(terms["balance"], routed, context, config.balance_per_sample)
            losses["load_balance"] = config.balance_weight * balance
        return losses


class ProMoEExpertChoiceRouter(PrototypeRouter):
    config: ProMoEExpertChoiceConfig

    def route(self, tokens: Tensor, routed: Tensor, context: RoutingContext) -> Routing:
        prototypes = self.unit_prototypes()
        all_scores = self.scores(context.all_tokens(self.cosines(tokens, prototypes)), softmax_dim=1)
        samples, length, _ = all_scores.shape
        count = tokens_per_expert(length, self.num_experts, self.config.experts_per_token)
        scores, taken = map(context.own_tokens, (all_scores, top_mask(all_scores, count, dim=1)))
        terms = {}
        if self.training and self.config.contrastive_weight:
            means = context.sequence_sum(taken.float().mT @ tokens) / count
            all_present = torch.ones_like(taken[:, :1])
            terms["per_sample"] = self.contrast(prototypes[:, None], means[:, None], all_present).squeeze(1)
        max_rows = context.row_bound(samples * self.num_experts * count)
        return Routing(expert_choice(scores, taken & routed[:, None, None], max_rows), {}, loss_terms=terms)

    def group_losses(self, terms: LossTerms, routed: Tensor, context: RoutingContext) -> dict[str, Tensor]:
        return {"contrastive": context.group_mean(terms["per_sample"], routed).sum(1).mean()}
