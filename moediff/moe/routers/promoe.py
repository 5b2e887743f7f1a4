"""ProMoE (Wei et al.): tokens go to the experts whose prototypes they resemble."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.kernels.autograd import first_order
from moediff.kernels.weights import MlpShape
from moediff.moe.config import ProMoEConfig, ProMoEExpertChoiceConfig, ProMoETokenChoiceConfig
from moediff.moe.context import RoutingContext
from moediff.moe.initializers import Initializer
from moediff.moe.routers.base import Gating
from moediff.moe.routers.linear import LinearRouter, tokens_per_expert, top_mask
from moediff.moe.routers.losses import balance_loss, balance_terms, membership
from moediff.moe.routers.routing import LossTerms, Routing


def _length(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=1, keepdim=True).clamp(min=1e-12)


class _Cosine(torch.autograd.Function):
    """The cosines of tokens [N, D] with unit prototypes [E, D]. Its backward is faster than autograd's."""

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


def contrastive_loss(prototypes: Tensor, means: Tensor, present: Tensor, temperature: float) -> Tensor:
    """ProMoE's routing contrastive loss [G, L]: each prototype must pick out its own tokens' mean.

    `prototypes` [E, L, D] are unit vectors and `means` is [G, L, E, D]. Experts that are not `present`
    [G, L, E] take no part.
    """
    logits = prototypes.transpose(0, 1) @ F.normalize(means, dim=-1).mT / temperature
    # Not -inf: a group with no expert at all must give 0 rather than NaN.
    logits = logits.masked_fill(~present[..., None, :], torch.finfo(logits.dtype).min)
    cross_entropy = -logits.log_softmax(-1).diagonal(dim1=-2, dim2=-1)
    return torch.where(present, cross_entropy, 0).sum(-1) / present.sum(-1).clamp(min=1)


class PrototypeRouter(LinearRouter):
    """`weight` holds one prototype for each routed expert."""

    config: ProMoEConfig
    allows_swiglu = False  # As in the published code.

    def initial_tensor(self, name: str, values: Initializer) -> Tensor:
        return values.normal(0.02)

    def expert_shapes(self, dense: MlpShape) -> tuple[MlpShape, MlpShape]:
        shape = MlpShape(self.hidden_size, 2 * self.hidden_size, swiglu=False)
        return shape, shape

    def multiply_adds(self, tokens: int) -> int:
        """The contrastive loss also takes the mean of each expert's tokens."""
        means = 2 * tokens * self.weight.numel() if self.config.contrastive_weight else 0
        return super().multiply_adds(tokens) + means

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
        return self.token_choice(gate, expert, loss_terms=terms)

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

    def upcycled_gating(self) -> Gating | None:
        return Gating() if self.config.gates_sum_to_one else None


class ProMoEExpertChoiceRouter(PrototypeRouter):
    config: ProMoEExpertChoiceConfig
    experts_choose = has_even_load = True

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
        return self.expert_choice(scores, taken, max_rows, loss_terms=terms)

    def group_losses(self, terms: LossTerms, routed: Tensor, context: RoutingContext) -> dict[str, Tensor]:
        return {"contrastive": context.group_mean(terms["per_sample"], routed).sum(1).mean()}
