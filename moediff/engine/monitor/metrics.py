"""The numbers that are logged for a step. docs/2-train/tracking.md explains each."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from moediff.distributed.cards import find_card
from moediff.distributed.device import hardware_name, peak_memory
from moediff.engine.metric_names import ACTIVE_PARAMETERS, MODEL_FLOPS, PARAMETERS, TEACHER_FLOPS, THROUGHPUT
from moediff.engine.trainer import StepResult, Trainer
from moediff.models.extra_losses import PREFIX as EXTRA_LOSSES
from moediff.moe.counting import active_parameters

Metrics = dict[str, Any]  # Floats, a list of them for each layer's load, and the settings of a score.

SPEED_WINDOW_STEPS = 50


def step_metrics(result: StepResult) -> Metrics:
    """The metrics that are reproducible, unlike those of speed and memory."""
    assert result.grad_norm is not None
    losses = {name: loss.item() for name, loss in result.losses.items()}
    metrics: Metrics = {
        "loss": sum(losses.values()),
        "grad_norm": result.grad_norm.item(),
        "lr": result.lr,
        **{name: value for name, value in losses.items() if name != "loss"},
    }
    for name, values in result.metrics.items():
        kind, _, layer = name.partition("/")
        if kind == "expert_load":
            load = values.tolist()
            total = sum(load) or 1
            metrics[name] = [rows / total for rows in load]
            metrics[f"busiest_expert/{layer}"] = max(load) * len(load) / total
            metrics[f"idle_experts/{layer}"] = load.count(0)
        else:
            metrics[name] = values.item()
    return metrics


def size_metrics(model: nn.Module) -> Metrics:
    """For a model that is not sharded yet. What only a loss uses, such as a projector, is left out."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    extra = sum(size for name, size in sizes.items() if name.startswith(EXTRA_LOSSES))
    return {PARAMETERS: sum(sizes.values()) - extra, ACTIVE_PARAMETERS: active_parameters(model) - extra}


def compute_metrics(trainer: Trainer) -> Metrics:
    """The FLOPs of all updates so far. There are none for a recipe whose cost is unknown."""
    compute, batch = trainer.compute_so_far(), trainer.layout.global_batch
    return {MODEL_FLOPS: batch * compute.model, TEACHER_FLOPS: batch * compute.teacher} if compute else {}


class Speedometer:
    """Measures throughput over the last steps, with the saves, previews and held-out losses between them."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.waited = trainer, 0.0
        self.marks = deque([(time.monotonic(), self.waited)], maxlen=SPEED_WINDOW_STEPS + 1)
        card = find_card(hardware_name(trainer.cluster.device)) if trainer.precision != "fp32" else None
        self.peak_tflops = trainer.config.log.peak_tflops or (card.tflops if card else None)

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.waited += time.monotonic() - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave this time out, by moving the earlier marks forward."""
        start = time.monotonic()
        try:
            yield
        finally:
            pause = time.monotonic() - start
            self.marks = deque([(at + pause, waited) for at, waited in self.marks], self.marks.maxlen)

    def count_step(self) -> None:
        self.marks.append((time.monotonic(), self.waited))

    def metrics(self) -> Metrics:
        """All ranks call this together."""
        cluster, (start, waited_before), (end, waited) = self.trainer.cluster, self.marks[0], self.marks[-1]
        job, step, steps = self.trainer.job, self.trainer.progress.step, len(self.marks) - 1
        images_per_second = self.trainer.layout.global_batch * steps / (end - start)
        flops_per_image = (sum(job.compute_after(step)) - sum(job.compute_after(step - steps))) / steps
        tflops = images_per_second * flops_per_image / cluster.ranks / 1e12
        own = {"speed/data_wait": (waited - waited_before) / (end - start)}
        own |= {f"memory/{place}_mib": size / 2**20 for place, size in peak_memory(cluster.device).items()}
        ranks = cluster.gather(own)
        return {
            THROUGHPUT: images_per_second,
            **({"speed/tflops": tflops} if tflops else {}),
            **({"speed/mfu": tflops / self.peak_tflops} if tflops and self.peak_tflops else {}),
            **{name: max(rank[name] for rank in ranks) for name in own},
        }
