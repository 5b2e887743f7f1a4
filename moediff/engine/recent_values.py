"""The values of every step since the last line of metrics, for `log.median`."""

import math
import statistics
from collections.abc import Mapping

import torch
from torch import Tensor


class Window:
    """Values stay on the device until a step is logged or saved."""

    def __init__(self, values: Mapping[str, list[float]]) -> None:
        self._read = {name: list(each) for name, each in values.items()}
        self._unread: dict[str, list[Tensor]] = {}

    def add(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._unread.setdefault(name, []).append(value)

    def values(self) -> dict[str, list[float]]:
        for name, tensors in self._unread.items():
            self._read.setdefault(name, []).extend(filter(math.isfinite, torch.stack(tensors).tolist()))
        self._unread.clear()
        return {name: list(values) for name, values in self._read.items() if values}

    def summary(self) -> dict[str, float]:
        return {
            f"{kind}/{name}": function(values)
            for name, values in sorted(self.values().items())
            for kind, function in (("median", statistics.median), ("mean", statistics.fmean))
        }
