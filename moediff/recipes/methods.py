"""The training methods that a config turns on, and how they work together."""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from moediff.data.stream import Batch, Example
from moediff.engine.job import Compute
from moediff.families.base.family import Family
from moediff.models.token_route import TokenRoute
from moediff.recipes.alignment.method import LOSS_NAME, Alignment
from moediff.recipes.extra_losses import ConfiguredLosses
from moediff.recipes.training_data.data import TrainingData
from moediff.recipes.tread import KEPT, Tread


class Methods:
    """TREAD and representation alignment. Either may be off, and most recipes' configs have neither."""

    def __init__(self, config: Any, network: Family, data: TrainingData, losses: ConfiguredLosses) -> None:
        self.network = network
        self.tread: Tread | None = None
        self.alignment: Alignment | None = None
        self.sections: dict[str, Any] = {}  # With their defaults filled in.
        if getattr(config, "tread", None):
            self.tread = Tread(config.tread, network)
            token_counts = data.tokens_by_bucket().values() or [network.tokens_per_sample]
            self.tread.require_fit(token_counts, config.parallel.sequence_parallel)
            self.sections["tread"] = self.tread.config
        if getattr(config, "repa", None):
            route = self.tread.blocks if self.tread else range(0)
            self.alignment = alignment = Alignment(config.repa, network, data, route, config.train.precision)
            losses.add(LOSS_NAME, alignment.new_loss, [alignment.block], alignment.weight)
            self.sections["repa"] = alignment.config

    def draw(self, example: Example, random: np.random.Generator) -> Example:
        return self.tread.draw(example, random) if self.tread else {}

    def route(self, batch: Batch, step: int) -> TokenRoute | None:
        return self.tread.route(batch, step) if self.tread else None

    def for_extra_losses(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """`batch` with the teacher's features, and with `kept_tokens` only while TREAD is in use."""
        is_routed = self.route(batch, step) is not None
        seen = {key: values for key, values in batch.items() if key != KEPT or is_routed}
        return seen | (self.alignment.targets(batch, step) if self.alignment else {})

    def describe(self) -> list[str]:
        lines, tokens = [], self.network.tokens_per_sample
        if tread := self.tread:
            lines.append(
                f"TREAD: {tread.kept_count(tokens)} of {tokens} tokens pass blocks {tread.blocks[0]} to "
                f"{tread.blocks[-1]}{_until(tread.config.stop_step)}"
            )
        if self.alignment:
            config = self.alignment.config
            lines.append(
                f"Alignment: {config.variant} of block {config.block} with {config.teacher}"
                f"{_until(config.stop_step)}"
            )
        return lines

    @cached_property
    def _flops(self) -> int:
        return self.network.training_flops()

    def compute_until(self, steps: int) -> Compute:
        """The model's and the teacher's FLOPs for one sample of each of the first `steps`."""
        tread, alignment, tokens = self.tread, self.alignment, self.network.tokens_per_sample
        routed = tread.config.steps_in_use(steps) if tread else 0
        model = steps * self._flops - (routed * tread.saved_flops if tread else 0)
        if alignment is None or not model:  # Some families do not know their cost.
            return Compute(model)
        aligned = alignment.config.steps_in_use(steps)
        projected = aligned * tokens
        if tread and alignment.block in tread.blocks:
            projected -= min(aligned, routed) * (tokens - tread.kept_count(tokens))
        return Compute(model + projected * alignment.projector_flops, aligned * alignment.teacher_flops)


def _until(stop_step: int | None) -> str:
    return f", until step {stop_step:,}" if stop_step else ""
