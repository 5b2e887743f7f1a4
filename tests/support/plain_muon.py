"""Muon for the DiT, stated by singular values."""

import math
from fnmatch import fnmatch

import torch

# Into how many matrices the rows of each weight are split.
PARTS = {
    "blocks.*.modulation.weight": 6,
    "blocks.*.qkv.weight": 3,
    "blocks.*.up[._]weight": 2,
    "blocks.*.proj.weight": 1,
    "blocks.*.down[._]weight": 1,
}


def by_singular_values(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values /= max(values.norm(), 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return ((left * values) @ right).float()


class PlainMuon:
    """One matrix after another, with the `settings` of a config's optimizer section."""

    def __init__(self, groups, settings):
        self.momentum, self.decay = settings.momentum, settings.weight_decay
        self.matrices, others, self.idle_with_momentum = [], [], 0
        rules = dict.fromkeys(settings.no_muon, 0) | PARTS
        for group in groups:
            if parts := next((count for glob, count in rules.items() if fnmatch(group["name"], glob)), 0):
                (weight,) = group["params"]
                self.matrices.append((weight, torch.zeros_like(weight), parts, group["lr"]))
            else:
                others.append(group)
        self.adamw = torch.optim.AdamW(others, betas=(0.9, 0.95), eps=settings.eps, weight_decay=self.decay)

    def zero_grad(self):
        self.adamw.zero_grad()
        for weight, *_ in self.matrices:
            weight.grad = None

    @torch.no_grad()
    def step(self):
        self.adamw.step()
        for weights, momenta, parts, lr in self.matrices:
            shape = -1, weights.shape[-2] // parts, weights.shape[-1]
            split = (each.view(shape) for each in (weights, momenta, weights.grad))
            for weight, momentum, gradient in zip(*split, strict=True):
                momentum.copy_(self.momentum * momentum + (1 - self.momentum) * gradient)
                weight *= 1 - lr * self.decay
                if gradient.any():
                    update = by_singular_values((1 - self.momentum) * gradient + self.momentum * momentum)
                    weight -= lr * 0.2 * math.sqrt(max(weight.shape)) * update
                else:
                    self.idle_with_momentum += bool(momentum.any())
