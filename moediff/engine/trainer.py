"""The state of a run on one rank, and one step of training."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from moediff.checkpoint.manifest import Progress
from moediff.config.timetable import Timetable
from moediff.data.stream import Batch, ExampleStream, micro_batches
from moediff.distributed.cluster import Cluster, neighbours
from moediff.distributed.device import tf32_matmuls
from moediff.distributed.randomness import seed_globals
from moediff.engine.job import BatchResult, Compute, TrainingJob
from moediff.engine.models import Models
from moediff.engine.optim.schedule import Schedule
from moediff.engine.plan import RunPlan
from moediff.engine.recent_values import Window
from moediff.engine.recipe_outputs import Preview
from moediff.engine.sharded_model import FrozenModel, ShardedModel
from moediff.engine.shared_errors import failing_together
from moediff.engine.zero.ema import ShardedEma
from moediff.engine.zero.loss_scale import LossScale
from moediff.engine.zero.user_models import RankAgreement
from moediff.models.modules import stored_buffers
from moediff.moe.context import RoutingContext
from moediff.moe.routers.base import Router
from moediff.seeding import random_stream

# TF32 is a setting of the whole process, so it is undone before the next run in that process.
_PRECISION_OF_RUN = ExitStack()


class StepResult(NamedTuple):
    """The tensors stay on the device until a step is logged."""

    losses: dict[str, Tensor]  # Means over the global batch.
    grad_norm: Tensor | None  # Before clipping. None for a step that was skipped.
    lr: float
    metrics: dict[str, Tensor]

    @property
    def applied(self) -> bool:
        return self.grad_norm is not None

    def scalars(self) -> dict[str, Tensor]:
        assert self.grad_norm is not None
        total = torch.stack(list(self.losses.values())).sum()
        values = {**self.losses, "loss": total, "grad_norm": self.grad_norm, **self.metrics}
        return {name: value for name, value in values.items() if value.dim() == 0}


class Trainer:
    """Holds the models, the optimizer and the progress. `moediff.engine.saving.state` loads their values."""

    def __init__(self, job: TrainingJob, plan: RunPlan, cluster: Cluster) -> None:
        self.job, self.config, self.layout, self.cluster = job, job.config, plan.layout, cluster
        epoch = len(job.examples) * job.examples.passes_in_epoch
        self.timetable = Timetable(self.config, epoch)
        self.schedule = Schedule(self.config, self.timetable)
        _PRECISION_OF_RUN.close()
        if self.config.train.tf32:
            _PRECISION_OF_RUN.enter_context(tf32_matmuls())
        self.model = ShardedModel(job, plan, cluster)
        self.ema = ShardedEma(self.model.stage, self.config.ema)
        self.frozen = {
            name: FrozenModel(source.module, job, plan, cluster) for name, source in job.frozen_models.items()
        }
        self.average = (
            FrozenModel(job.build_model(), job, plan, cluster, self.model) if job.calls_average else None
        )
        companions = [each.module for each in self.companions]
        self.models = Models(self.model.engine, self.model.module, self.frozen, self.average, companions)
        self._checks = (
            RankAgreement(cluster, self.config.parallel.zero_stage) if job.runs_users_code else None
        )
        self.loss_scale = LossScale() if plan.precision == "fp16" else None
        self.precision, self.progress = plan.precision, Progress()
        self.window = Window({})
        # What the earlier steps cost beyond what the present config says, as settings may change on resume.
        self._compute_offset = Compute(0)
        self._group_ranks = neighbours(self.layout.ranks_per_group, stride=self.layout.sequence)

    @property
    def companions(self) -> list[FrozenModel]:
        return [*self.frozen.values(), *([self.average] if self.average else [])]

    @property
    def previewed_weights(self) -> str:
        return "EMA" if self.job.previews_average and self.config.ema.enabled else "live"

    def compute_so_far(self) -> Compute | None:
        """None for a recipe whose cost is unknown."""
        (model, teacher), offset = self._compute_by_config(), self._compute_offset
        return Compute(float(model) + offset.model, float(teacher) + offset.teacher) if model else None

    def restore_compute(self, stored: tuple[float, float] | None) -> None:
        """`stored` is the cost up to the present step. Older checkpoints do not have it."""
        model, teacher = self._compute_by_config()
        self._compute_offset = Compute(stored[0] - model, stored[1] - teacher) if stored else Compute(0)

    def _compute_by_config(self) -> Compute:
        model, teacher = self.job.compute_after(self.progress.step)
        optimizer = self.progress.step * self.model.optimizer_flops / self.layout.global_batch
        return Compute(model and model + optimizer, teacher)

    def publish(self) -> None:
        """Make the models use the state that all ranks have loaded."""
        self.model.stage.publish()
        self.job.recipe.step = self.progress.step
        self._refresh_average()

    def _refresh_average(self) -> None:
        if self.average:
            self.average.follow(self.model, self.ema.values)

    def batches(self) -> Generator[Batch, None, None]:
        """This rank's micro-batches from the present position on."""
        size = self.layout.micro_batch
        return micro_batches(
            ExampleStream(self.job.examples, self.config.seed),
            first=self.progress.examples_seen + self.layout.first_example(self.cluster.rank),
            size=size,
            stride=self.layout.data_ranks * size,
            workers=self.job.workers,
            pin_memory=self.cluster.device.type == "cuda",
        )

    def step(self, batches: Iterator[Batch]) -> StepResult:
        """Train on one global batch, whose micro-batches are on the device.

        If the gradient is not finite, only the data position and the loss scale change.
        """
        stage, scale = self.model.stage, self.loss_scale.value if self.loss_scale else 1.0
        lr = self.schedule(self.progress.step)
        self.model.begin_step(lr)
        buffers = stored_buffers(self.model.module) if self.job.runs_users_code else {}
        buffers_before = {name: buffer.detach().clone() for name, buffer in buffers.items()}

        results = []
        for index in range(self.layout.accumulation):
            if index > 0:
                self.model.engine.step()  # Between micro-batches, DeepSpeed's step only advances its counter.
            place = index * self.layout.data_ranks + self.cluster.rank // self.layout.sequence
            self.seed_globals(
                self.config.seed, "pass", self.progress.step, self.progress.examples_seen, place
            )
            results.append(self.job.losses(self.models, next(batches), self.routing()))
            losses, _, metrics = results[-1]
            total = torch.stack(list(losses.values())).sum()
            if self._checks:
                self._checks.require(list(losses | metrics), total, self.model.module)
            stage.backward(total, scale)
        grad_norm = self.model.apply_step(scale)

        losses, router_statistics, metrics = _global_mean(results)
        result = StepResult(losses, grad_norm, lr, metrics)
        if not result.applied:
            for name, values in buffers_before.items():
                self.model.module.get_buffer(name).data = values
        if not result.applied or (self.progress.step + 1) % self.timetable.reuse == 0:
            self.progress.examples_seen += self.layout.global_batch
        if self.loss_scale:
            self.loss_scale.update(overflowed=not result.applied)
        if result.applied:
            self.progress.step += 1
            self.job.recipe.step = self.progress.step
            self.ema.update(self.progress.step, is_last=self.progress.step == self.timetable.steps)
            for name, statistic in router_statistics.items():
                cast(Router, self.model.module.get_submodule(name)).observe(statistic)
            self._refresh_average()
            if self.config.log.median:
                self.window.add(result.scalars())
        return result

    def on_device(self, batch: Batch) -> Batch:
        return {key: value.to(self.cluster.device, non_blocking=True) for key, value in batch.items()}

    def seed_globals(self, seed: int, *purpose: str | int) -> None:
        """Seed the global generators, so that dropout is the same after a resume and in a sequence group."""
        seed_globals(random_stream(seed, *purpose), on_gpu=self.cluster.device.type == "cuda")

    def routing(self) -> RoutingContext:
        return RoutingContext(self.layout.routing_group, self._group_ranks, self.progress.step)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, with the weights that previews and held-out losses use. All ranks enter together."""
        weights = self.ema.in_place_of_weights() if self.job.previews_average else nullcontext()
        with weights, self.models.evaluating():
            yield

    def preview(self) -> Preview | None:
        self.seed_globals(self.config.seed, "preview")
        with self.evaluating(), failing_together(self.cluster):
            return self.job.preview(self.models)


@torch.no_grad()
def _global_mean(results: list[BatchResult]) -> BatchResult:
    """The mean over micro-batches and ranks, in a single collective."""
    rows = [
        torch.cat([value.flatten().float() for part in result for value in part.values()])
        for result in results
    ]
    flat = torch.stack(rows).mean(0) / dist.get_world_size()
    dist.all_reduce(flat)
    means = iter(flat.split([value.numel() for part in results[0] for value in part.values()]))
    return BatchResult._make(
        {name: next(means).view(value.shape) for name, value in part.items()} for part in results[0]
    )
