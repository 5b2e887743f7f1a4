"""A run's metrics.jsonl, read in one pass and in bounded memory however long the run is."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from moediff.errors import explain_os_errors

MAX_POINTS = 512
LOAD_PREFIX = "expert_load/"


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


@dataclass
class History:
    curves: dict[str, Series] = field(default_factory=dict)
    loads: dict[str, Series] = field(default_factory=dict)  # By block.
    step: int | None = None
    notes: list[str] = field(default_factory=list)


def read_history(path: Path) -> History:
    series: dict[str, Series] = defaultdict(Series)
    history, unreadable = History(), 0
    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        for line in filter(bytes.strip, file):
            try:
                history.step = _add_record(series, json.loads(line))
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
            kept[name.removeprefix(LOAD_PREFIX)] = each
    return history


def _add_record(series: dict[str, Series], record: dict[str, Any]) -> int:
    step = int(record["step"])
    for name, value in record.items():
        if name.startswith(LOAD_PREFIX):
            series[name].add(step, value)
        elif _is_loss(name) and not isinstance(value, list):
            series[name].add(step, [value])
    return step


def _is_loss(name: str) -> bool:
    if name.startswith("held_out/"):
        return not name.startswith("held_out/noise_")
    return "/" not in name and name not in ("step", "grad_norm", "lr")


def smoothed(values: np.ndarray) -> np.ndarray:
    """A centred mean over up to 25 points. It narrows at both ends, and most where losses fall fast."""
    index = np.arange(len(values))
    reach = np.minimum(min(len(values) // 12, 12), np.minimum(index // 4, index[::-1]))
    return np.array([values[at - half : at + half + 1].mean() for at, half in zip(index, reach, strict=True)])
