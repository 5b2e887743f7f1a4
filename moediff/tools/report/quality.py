"""The runs' scores, grouped by the settings that made them, and what each run spent to reach them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moediff.tools.report.charts import Pen, score_chart
from moediff.tools.report.history import Scored


class Axis(NamedTuple):
    title: str
    unit: str
    field: str  # Of `Scored`.


STEPS = Axis("steps", "step", "step")
MODEL_COMPUTE = Axis("the model's compute", "training FLOPs", "model_flops")
TOTAL_COMPUTE = Axis("compute with the teacher", "training FLOPs, with the teacher's", "total_flops")


@dataclass(frozen=True)
class Comparison:
    """Scores that were made with the same settings, by the pen of their run."""

    settings: dict[str, str]
    scores: dict[Pen, list[Scored]]

    @property
    def axes(self) -> list[Axis]:
        points = [each for scores in self.scores.values() for each in scores]
        has_compute = any(each.model_flops for each in points)
        has_teacher = any(each.total_flops != each.model_flops for each in points)
        return [STEPS, *[MODEL_COMPUTE] * has_compute, *[TOTAL_COMPUTE] * has_teacher]

    def charts(self) -> dict[str, str]:
        return {f"Fréchet distance against {axis.title}": self._chart(axis) for axis in self.axes}

    def best(self, pen: Pen) -> Scored:
        return min(self.scores[pen], key=lambda each: each.distance)

    def cost(self, pen: Pen, target: Pen, axis: Axis) -> str:
        """What a run had spent at its first score that is as good as the best of `target`."""
        best = self.best(target)
        first = next((each for each in self.scores[pen] if each.distance <= best.distance), None)
        if first is None:
            return "not reached"
        spent, by_target = getattr(first, axis.field), getattr(best, axis.field)
        if not spent:
            return "not logged"
        amount = f"{spent:,}" if axis is STEPS else f"{spent:.3g}"
        return f"{amount} ({spent / by_target:.2f}×)" if by_target and pen != target else amount

    def _chart(self, axis: Axis) -> str:
        curves = {
            pen: [(at, each.distance) for each in scores if (at := getattr(each, axis.field))]
            for pen, scores in self.scores.items()
        }
        return score_chart(curves, axis.unit, is_count=axis is STEPS)


def comparisons(scores: Mapping[Pen, Sequence[Scored]]) -> list[Comparison]:
    """A run whose settings changed on a resume is in more than one."""
    found: dict[str, Comparison] = {}
    for pen, points in scores.items():
        for point in points:
            settings = {key: str(value) or "none" for key, value in sorted(point.settings.items())}
            group = found.setdefault(json.dumps(settings), Comparison(settings, {}))
            group.scores.setdefault(pen, []).append(point)
    return list(found.values())


def differing_keys(groups: Sequence[Comparison]) -> list[str]:
    keys = sorted({key for group in groups for key in group.settings})
    return [key for key in keys if len({group.settings.get(key) for group in groups}) > 1]
