"""The numbers that are logged for a step. docs/2-train/tracking.md explains each."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from moediff.distributed.cards import find_card
from moediff.distributed.device import hardware_name, peak_memory
from moediff.engine.trainer import StepResult, Trainer

Metrics = dict[str, Any]  # Floats, and a list of them for each layer's load.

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


class Speedometer:
    """Measures throughput over the last steps, including the saves, previews and validation between them."""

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

    def count_step(self) -> None:
        self.marks.append((time.monotonic(), self.waited))

    def metrics(self) -> Metrics:
        """All ranks call this together."""
        cluster, (start, waited_before), (end, waited) = self.trainer.cluster, self.marks[0], self.marks[-1]
        images_per_second = self.trainer.layout.global_batch * (len(self.marks) - 1) / (end - start)
        tflops = images_per_second * self.trainer.job.flops_per_sample / cluster.ranks / 1e12
        own = {"speed/data_wait": (waited - waited_before) / (end - start)}
        own |= {f"memory/{place}_mib": size / 2**20 for place, size in peak_memory(cluster.device).items()}
        ranks = cluster.gather(own)
        return {
            "speed/images_per_second": images_per_second,
            **({"speed/tflops": tflops} if tflops else {}),
            **({"speed/mfu": tflops / self.peak_tflops} if tflops and self.peak_tflops else {}),
            **{name: max(rank[name] for rank in ranks) for name in own},
        }
