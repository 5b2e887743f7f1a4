"""The moving average of the weights. Each rank averages the fp32 shards that it owns."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moediff.config.schema import EmaConfig
from moediff.engine.zero.stepping import Stage


def ema_decay(config: EmaConfig, update: int) -> float:
    """The decay of update number `update`. Without a warm-up, a short run's EMA stays near its start."""
    if config.warmup == "power":
        return min(config.decay, 1 - update ** (-2 / 3))
    return min(config.decay, update / (update + 9)) if config.warmup else config.decay


class ShardedEma:
    """The EMA of this rank's shards. When disabled, it aliases the live weights and takes no memory."""

    def __init__(self, stage: Stage, config: EmaConfig) -> None:
        self.stage, self.config = stage, config
        self.values = [shard.weights for shard in stage.owned]  # One for each owned shard.
        if not config.enabled:
            return
        # An average is laid out like its master buffer, so that an update is one operation for each buffer.
        masters = {shard.master: shard.master.detach() for shard in stage.owned}
        device = "cpu" if config.on_cpu else None
        averages = {master: weights.to(device, copy=True) for master, weights in masters.items()}
        self.weights, self.averages = list(masters.values()), list(averages.values())
        self.values = [shard.within(averages[shard.master]) for shard in stage.owned]

    def update(self, step: int, is_last: bool) -> None:
        every = self.config.every
        if not (self.config.enabled and self.values and (step % every == 0 or is_last)):
            return
        share = 1 - ema_decay(self.config, -(-step // every))
        if not self.config.on_cpu:
            torch._foreach_lerp_(self.averages, self.weights, share)
            return
        for average, shard in zip(self.values, self.stage.owned, strict=True):
            average.lerp_(shard.weights.cpu(), share)

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        """Swap the EMA into the model, and restore the live weights on exit.

        All ranks must enter together.
        """
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        if not self.config.enabled:
            return
        for average, shard in zip(self.values, self.stage.owned, strict=True):
            weights = shard.weights.to(average.device, copy=True)
            shard.weights.copy_(average)
            average.copy_(weights)
        self.stage.publish()
