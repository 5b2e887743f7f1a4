"""A run's metrics.jsonl, read in one pass and in bounded memory however long the run is."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moediff.engine.metric_names import COSTS, DISTANCE, MODEL_FLOPS, SETTINGS, TEACHER_FLOPS, THROUGHPUT
from moediff.errors import explain_os_errors

MAX_POINTS = 512
LOAD_PREFIX = "expert_load/"
PROGRESS = (THROUGHPUT, "grad_norm")


class Series:
    """A downsampled curve. Each point is the mean of `stride` logged steps, and `stride` doubles whenever
    there would be more than MAX_POINTS.
    """

    def __init__(self) -> None:
        self.stride, self.not_finite = 1, 0
        self.last: np.ndarray | None = None  # The newest values that were finite, as they were logged.
        self._sums: list[np.ndarray] = []  # For each point, the sums of 1, of the step and of the values.

    def add(self, step: int, values: list[float]) -> None:
        row, sums = np.array([1, step, *values], dtype=float), self._sums
        if not np.isfinite(row).all():
            self.not_finite += 1
            return
        if sums and len(row) != len(sums[0]):
            raise ValueError("the number of values has changed")
        self.last = row[2:]
        if sums and sums[-1][0] < self.stride:
            sums[-1] = sums[-1] + row
            return
        if len(sums) == MAX_POINTS:
            sums[:] = [first + second for first, second in zip(sums[::2], sums[1::2], strict=True)]
            self.stride *= 2
        sums.append(row)

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps [P], and values [P, columns]."""
        sums = np.stack(self._sums)
        return sums[:, 1] / sums[:, 0], sums[:, 2:] / sums[:, :1]


class Scored(NamedTuple):
    step: int
    distance: float
    settings: dict[str, Any]
    model_flops: float  # 0 if they are not logged.
    total_flops: float


@dataclass
class History:
    curves: dict[str, Series] = field(default_factory=dict)
    loads: dict[str, Series] = field(default_factory=dict)  # By block.
    progress: dict[str, Series] = field(default_factory=dict)  # Those in `PROGRESS`.
    scores: list[Scored] = field(default_factory=list)
    costs: dict[str, float] = field(default_factory=dict)  # The newest values of `COSTS`.
    step: int | None = None
    notes: list[str] = field(default_factory=list)


def read_history(path: Path) -> History:
    series: dict[str, Series] = defaultdict(Series)
    history, unreadable = History(), 0
    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        for line in filter(bytes.strip, file):
            try:
                record = json.loads(line)
                history.step = _add_record(series, record)
                _add_costs(history, history.step, record)
            except (ValueError, TypeError, KeyError, OverflowError):
                unreadable += 1
    if unreadable:
        history.notes.append(
            f"Lines of {path.name} that are cut short or damaged, and left out: {unreadable:,}."
        )
    for name, each in series.items():
        if each.not_finite:
            history.notes.append(f"Values of {name} that are not finite, and left out: {each.not_finite:,}.")
        if each.last is not None:
            kept = history.loads if name.startswith(LOAD_PREFIX) else history.curves
            kept = history.progress if name in PROGRESS else kept
            kept[name.removeprefix(LOAD_PREFIX)] = each
    return history


def _add_record(series: dict[str, Series], record: dict[str, Any]) -> int:
    step = int(record["step"])
    for name, value in record.items():
        if name.startswith(LOAD_PREFIX):
            series[name].add(step, value)
        elif (_is_loss(name) or name in PROGRESS) and not isinstance(value, list):
            series[name].add(step, [value])
    return step


def _add_costs(history: History, step: int, record: dict[str, Any]) -> None:
    costs = {name: _finite(record[name]) for name in COSTS if name in record}
    history.costs |= costs
    if DISTANCE in record:
        model, teacher = costs.get(MODEL_FLOPS, 0), costs.get(TEACHER_FLOPS, 0)
        distance, settings = _finite(record[DISTANCE]), dict(record[SETTINGS])
        history.scores.append(Scored(step, distance, settings, model, model + teacher))


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError("moediff writes no such score or cost")
    return value


def _is_loss(name: str) -> bool:
    if name.startswith("held_out/"):
        return not name.startswith("held_out/noise_")
    return "/" not in name and name not in ("step", "grad_norm", "lr")


def smoothed(values: np.ndarray) -> np.ndarray:
    """A centred mean over up to 25 points. It narrows at both ends, and most where losses fall fast."""
    index = np.arange(len(values))
    reach = np.minimum(min(len(values) // 12, 12), np.minimum(index // 4, index[::-1]))
    return np.array([values[at - half : at + half + 1].mean() for at, half in zip(index, reach, strict=True)])
