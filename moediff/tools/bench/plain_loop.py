"""The training loop of a research script, as the baseline for the engine's speed and results."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moediff.checkpoint.reader import RangeReader
from moediff.data.stream import Batch
from moediff.distributed.cluster import Cluster
from moediff.engine.job import TrainingJob
from moediff.engine.plan import DTYPES
from moediff.kernels.selection import use_kernel
from moediff.moe.initializers import materialize


class PlainLoop:
    """DDP with every expert on every rank, the `reference` backend, fused AdamW, clipping and an EMA."""

    def __init__(self, job: TrainingJob, read: RangeReader, cluster: Cluster, precision: str) -> None:
        self.job, self.device, self.dtype = job, cluster.device, DTYPES[precision]
        self.model = filled(job.build_model(), read, cluster.device).train()
        use_kernel(self.model, "reference")
        self.parallel = DistributedDataParallel(self.model, init_sync=False)
        if dist.get_backend() == dist.Backend.FAKE:
            self.parallel.register_comm_hook(None, _simulated_all_reduce)
        self.weights: list[Tensor] = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.averages = [weight.detach().clone() for weight in self.weights]
        settings = job.config.optimizer
        self.optimizer = torch.optim.AdamW(
            self.weights, settings.lr, weight_decay=settings.weight_decay, fused=True
        )

    def step(self, batch: Batch) -> Tensor:
        """Train on this rank's `batch`, which is one routing group. Return the loss."""
        config = self.job.config
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            losses = self.job.recipe.losses(self.parallel, batch)
        loss = torch.stack(list(losses.values())).sum()
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights, config.optimizer.max_grad_norm or torch.inf, foreach=True)
        self.optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.averages, self.weights, 1 - config.ema.decay)
        return loss.detach()


def _simulated_all_reduce(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """The fake process group's own futures have no value, which DDP needs."""
    dist.all_reduce(bucket.buffer())
    result: torch.futures.Future[Tensor] = torch.futures.Future()
    result.set_result(bucket.buffer())
    return result


def filled(model: nn.Module, read: RangeReader, device: torch.device) -> nn.Module:
    materialize(model, read, device)
    return model
