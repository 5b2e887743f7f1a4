"""Timing several ways to do one job, so that a machine's changing speed favours none of them."""

import random
import time
from collections.abc import Callable, Mapping

import torch

WARMUP_ROUNDS = 2
CALLS_ON_GPU = 5  # The calls run back to back, so that the host queues work ahead as in training.


def time_interleaved(
    runs: Mapping[str, Callable[[], object]],
    rounds: int,
    device: torch.device,
    before_each: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Milliseconds for each run in each round. The order is shuffled, and the same on every rank."""
    calls = CALLS_ON_GPU if device.type == "cuda" else 1
    times: dict[str, list[float]] = {name: [] for name in runs}
    order = random.Random(0)
    for _ in range(WARMUP_ROUNDS + rounds):
        for name in order.sample(list(runs), len(runs)):
            before_each()
            start = _clock(device)
            for _ in range(calls):
                runs[name]()
            times[name].append(1000 * (_clock(device) - start) / calls)
    return {name: values[WARMUP_ROUNDS:] for name, values in times.items()}


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
