"""What `moediff sample` is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from moediff.diffusion.config import SamplePrecision
from moediff.families.base.stored import WeightsName
from moediff.inference.loading import OpenOptions
from moediff.kernels.names import KernelName
from moediff.tools.sampling.conditioned import ConditionRequest


@dataclass(frozen=True)
class Request:
    run: str | Path
    out: Path
    num: int | None
    seed: int
    weights: WeightsName | None
    precision: SamplePrecision
    kernel: KernelName
    checkpoints: list[int | Literal["all"]]  # Steps. If empty, the newest checkpoint.
    guidances: list[float]  # If empty, the run's own scale.
    overrides: dict[str, Any]  # Changes to the run's `sample` section.
    options: OpenOptions
    conditions: ConditionRequest
    classes: Sequence[str] = ()  # Names or numbers. If empty, all classes.
    size: tuple[int | None, int | None] = (None, None)  # Height and width in pixels, if not the model's.
    shard: bool | None = None  # If None, the free memory decides.
    guide: str | None = None  # A stored model, for autoguidance.
    autoguidance: bool = False  # Whether the guide is an early checkpoint of the run.

    @property
    def is_sweep(self) -> bool:
        return bool(self.checkpoints) or len(self.guidances) > 1
