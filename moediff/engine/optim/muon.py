"""Muon (Jordan et al.) for the hidden matrices and AdamW for the other weights, on any layout.

ZeRO steps flat shards, so a step has two parts. `Muon.step` does all that works element by element.
`Muon.step_matrices` then brings each matrix whole to one rank to orthogonalise its update.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moediff.distributed.cluster import Cluster
from moediff.engine.optim.matrix_exchange import Owned, Round, plan_rounds
from moediff.engine.zero.shards import Shard
from moediff.models.hidden_matrices import MatrixShape

NEWTON_SCHULZ_STEPS = 5
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
SMALLEST_NORM = 1e-7
# An update of this RMS is about as large as AdamW's, so that one learning rate suits both (Liu et al.).
UPDATE_RMS = 0.2


def orthogonalised(matrices: Tensor) -> Tensor:
    """[B, m, n] with their singular values moved to about 1. In bf16, rounding would change them by 2-5%."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(SMALLEST_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return x


def orthogonalising_flops(shape: MatrixShape) -> int:
    short, long = sorted(shape)
    return NEWTON_SCHULZ_STEPS * 2 * short**2 * (2 * long + short)


class Muon(torch.optim.AdamW):
    """A group with `has_matrices` gets Muon's steps, and any other AdamW's."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float, **adamw: Any) -> None:
        super().__init__(groups, fused=True, **adamw)
        self.momentum = momentum
        self.rounds: list[Round] = []
        # Each is laid out like its master buffer, and holds the gradient and later the update.
        self.updates: dict[Tensor, Tensor] = {}
        self._rates: dict[Tensor, float] = {}  # Of the master buffers that have a gradient in this step.

    def lay_out(self, shapes: Mapping[str, MatrixShape], owned: Sequence[Shard], cluster: Cluster) -> None:
        """Plan the exchange of the matrices, once ZeRO has sharded them. All ranks call this together."""
        shards = [shard for shard in owned if shard.name in shapes]
        self.updates = {master: torch.zeros_like(master) for master in {shard.master for shard in shards}}
        views = {shard.name: Owned(shard.start, shard.within(self.updates[shard.master])) for shard in shards}
        self.rounds = plan_rounds(shapes, views, cluster)

    @property
    def flops_per_step(self) -> int:
        """Of all ranks together."""
        return sum(each.count * orthogonalising_flops(each.shape) for each in self.rounds)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gradients = {}
        for group in self.param_groups:
            for master in group["params"] if group.get("has_matrices") else ():
                if master.grad is not None:
                    self._take_gradient(master, master.grad, group["lr"], group["weight_decay"])
                    gradients[master], master.grad = master.grad, None
        super().step()  # AdamW skips the parameters that have no gradient.
        for master, gradient in gradients.items():  # An offloaded optimizer reuses these buffers.
            master.grad = gradient

    def _take_gradient(self, master: Tensor, gradient: Tensor, lr: float, weight_decay: float) -> None:
        if not (state := self.state[master]):
            state["momentum_buffer"] = torch.zeros_like(master)
        state["momentum_buffer"].lerp_(gradient, 1 - self.momentum)
        if weight_decay:
            master.mul_(1 - lr * weight_decay)
        if master in self.updates:
            self.updates[master].copy_(gradient)
            self._rates[master] = lr

    @torch.no_grad()
    def step_matrices(self) -> None:
        """Finish the step on the owned shards, which must then be published. All ranks call this together."""
        rates, self._rates = self._rates, {}
        for master in self.updates.keys() - rates.keys():
            self.updates[master].zero_()
        have_gradients = [each.nonzero_matrices() for each in self.rounds]
        for master in rates:  # This is Nesterov's look-ahead.
            self.updates[master].lerp_(self.state[master]["momentum_buffer"], self.momentum)
        for each, has_gradient in zip(self.rounds, have_gradients, strict=True):
            each.transform(partial(_update, has_gradient))
        for master, lr in rates.items():
            master.sub_(self.updates[master], alpha=lr)


def _update(has_gradient: Tensor, directions: Tensor) -> Tensor:
    """An expert that got no token stays still. It would otherwise take full steps on its stale momentum."""
    scale = UPDATE_RMS * math.sqrt(max(directions.shape[1:]))
    return orthogonalised(directions) * (scale * has_gradient[:, None, None])
