"""One linear classifier for each tap. They share the UNet's forward passes, but train independently."""

import logging
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moediff.console import progress_bar
from moediff.data.stream import Batch
from moediff.distributed.cluster import Cluster
from moediff.errors import TrainingError
from moediff.tools.probe.features import Encoder
from moediff.tools.probe.splits import Split

logger = logging.getLogger(__name__)


class Training(NamedTuple):
    epochs: int
    batch_size: int  # Over all ranks.
    lr: float
    seed: int


class Heads:
    """All ranks call each method together, and hold the same weights."""

    def __init__(self, encoder: Encoder, classes: int, training: Training, cluster: Cluster) -> None:
        self.encoder, self.training, self.cluster = encoder, training, cluster
        # Each tap has a row for each feature and a bias row. The problem is convex, so all start at zero.
        self.rows = [width + 1 for width in encoder.widths]
        self.weights = torch.zeros(sum(self.rows), classes, device=cluster.device, requires_grad=True)

    def fit(self, split: Split) -> None:
        epochs, size, lr, seed = self.training
        optimizer, cluster = torch.optim.Adam([self.weights], lr), self.cluster
        with progress_bar("image", is_shown=cluster.is_main) as bar:
            task = bar.add_task("", total=epochs * len(split))
            for epoch in range(epochs):
                optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * epoch / epochs)) / 2
                losses = torch.zeros(len(self.rows), device=cluster.device)
                for batch, whole in split.batches(size, seed, cluster, epoch):
                    self.weights.grad = gradient = torch.zeros_like(self.weights)
                    if batch:
                        sums = [
                            F.cross_entropy(each, batch["label"], reduction="sum")
                            for each in self._logits(batch)
                        ]
                        (torch.stack(sums).sum() / whole).backward()
                        losses += torch.stack(sums).detach()
                    dist.all_reduce(gradient)
                    optimizer.step()
                    bar.advance(task, whole)
                dist.all_reduce(losses)
                if not losses.isfinite().all():
                    raise TrainingError("The probe's loss is not finite. Check the model, or lower --lr.")
                logger.info("epoch %d/%d  loss %.4f", epoch + 1, epochs, losses.min() / len(split))

    @torch.no_grad()
    def accuracies(self, split: Split) -> list[float]:
        """Top-1, for each tap."""
        hits = torch.zeros(len(self.rows), dtype=torch.int64, device=self.cluster.device)
        for batch, _ in split.batches(self.training.batch_size, self.training.seed, self.cluster):
            if batch:
                hits += (torch.stack(self._logits(batch)).argmax(-1) == batch["label"]).sum(1)
        dist.all_reduce(hits)
        return [count / len(split) for count in hits.tolist()]

    def keep_only(self, index: int) -> None:
        self.weights, self.rows = self.weights.detach().split(self.rows)[index], [self.rows[index]]
        self.encoder = self.encoder.narrowed_to(self.encoder.taps[index])

    def _logits(self, batch: Batch) -> list[Tensor]:
        features = self.encoder(batch["data"], batch["noise"])
        heads = self.weights.split(self.rows)
        return [values @ head[:-1] + head[-1] for values, head in zip(features, heads, strict=True)]
