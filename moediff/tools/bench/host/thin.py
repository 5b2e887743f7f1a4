"""A preset at its real depth and experts but a tiny width: all of its host work, and little arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from moediff.checkpoint.reader import RangeReader
from moediff.data.stream import Batch
from moediff.distributed.cluster import Cluster
from moediff.engine.job import TrainingJob, job_of
from moediff.engine.plan import DTYPES, RunPlan, plan_run
from moediff.engine.saving.state import initialize, load_unsaved
from moediff.engine.trainer import Trainer
from moediff.kernels.selection import select_backend, use_kernel
from moediff.recipes.registry import load_recipe_config
from moediff.recipes.setting_up import make_recipe
from moediff.seeding import random_stream

SAMPLES_PER_RANK = 4
ROUTING_GROUPS = 4  # As in the presets' batch of 256.
CLASSES = 10
THIN_MODEL = [
    "model.hidden_size=16",
    "model.num_heads=2",
    "model.input_size=4",
    f"model.num_classes={CLASSES}",
]
SYNTHETIC = ["data.kind=synthetic", "data.path=null", "data.workers=0", "validation.samples=0"]
WEIGHT_STD = 0.1  # With a smaller std, an expert's update would be lost in the rounding of its weights.


@dataclass(frozen=True)
class ThinRun:
    preset: str
    kernel: str
    precision: str
    overrides: tuple[str, ...]  # Config keys, such as `parallel.zero_stage=1`.

    def job(self, ranks: int) -> TrainingJob:
        batch = SAMPLES_PER_RANK * ranks
        group = batch // ROUTING_GROUPS if ranks % ROUTING_GROUPS == 0 else SAMPLES_PER_RANK
        overrides = [
            *THIN_MODEL,
            *SYNTHETIC,
            f"train.global_batch_size={batch}",
            f"train.routing_group_size={group}",
            f"train.precision={self.precision}",
            *self.overrides,
        ]
        return job_of(make_recipe(load_recipe_config(self.preset, overrides, lambda note: None)))

    def trainer(self, cluster: Cluster) -> Trainer:
        job = self.job(cluster.ranks)
        plan = plan_run(job.config, job.network.moe, cluster.ranks)
        return ready_trainer(job, plan, cluster, self.backend_name(cluster.device), random_weights(job))

    def backend_name(self, device: torch.device) -> str:
        return select_backend(self.kernel, device, DTYPES[self.precision]).name


def ready_trainer(
    job: TrainingJob, plan: RunPlan, cluster: Cluster, kernel: str, read: RangeReader
) -> Trainer:
    """A trainer with the weights that `read` gives, and no run folder."""
    trainer = Trainer(job, plan, cluster)
    use_kernel(trainer.model.module, kernel)
    load_unsaved(trainer)
    initialize(trainer, read)
    trainer.publish()
    return trainer


def random_weights(job: TrainingJob) -> RangeReader:
    """Unlike the initial weights, these have no zeroed layer, so every gradient is a real one."""
    sizes = {name: tensor.numel() for name, tensor in job.build_model().state_dict().items()}

    def read(name: str, start: int, stop: int) -> torch.Tensor:
        values = random_stream(0, name).standard_normal(sizes[name], dtype=np.float32)
        return WEIGHT_STD * torch.from_numpy(values[start:stop])

    return read


def first_batches(trainer: Trainer) -> list[Batch]:
    """The micro-batches of the first step, with exactly one null label on each rank."""
    stream = trainer.batches()
    batches = [next(stream) for _ in range(trainer.layout.accumulation)]
    batches[0]["label"] %= CLASSES
    batches[0]["label"][0] = CLASSES
    return list(map(trainer.on_device, batches))


def engine_step(trainer: Trainer, batches: list[Batch]) -> Callable[[], None]:
    """One turn of the training loop: the ranks' poll for a stop, a save or an error, then the step."""

    def step() -> None:
        trainer.cluster.gather(None)
        if not trainer.step(iter(batches)).applied:
            raise RuntimeError("The thin model's gradient is not finite, so its step would be skipped.")

    return step
