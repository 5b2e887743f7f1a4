"""From the runs' scores to the compute that each needs, as a table and as a chart."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import mean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from demos.compare_methods.training import CONFIGS, FAST, METHODS, PUBLISHED, Run, Score
from moediff.console import markdown_table
from moediff.tools.report.charts import PENS

Curve = Sequence[Score]
COSTS = {"flops": "without the teacher", "flops_with_teacher": "with the teacher"}
TERA = 1e12


def compute_to_reach(curve: Curve, target: float, cost: str) -> float:
    """Where the curve first falls to `target`, interpolated linearly in the logarithms of both axes."""
    if curve[0].distance <= target:
        return getattr(curve[0], cost)
    for before, after in pairwise(curve):
        if after.distance <= target:
            share = np.log(before.distance / target) / np.log(before.distance / after.distance)
            return float(getattr(before, cost) ** (1 - share) * getattr(after, cost) ** share)
    raise ValueError(f"The curve never falls to {target}.")


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Seeds have the same steps and the same compute."""
    return [
        same[0]._replace(distance=mean(each.distance for each in same)) for same in zip(*curves, strict=True)
    ]


class Results:
    def __init__(self, curves: Mapping[Run, Curve], rates: Mapping[str, float]) -> None:
        """`rates` has the chosen learning rate of each of the two recipes."""
        self.curves, self.rates = curves, rates
        self.seeds = {
            recipe: [curve for run, curve in curves.items() if (run.recipe, run.lr) == (recipe, lr)]
            for recipe, lr in rates.items()
        }
        self.published = mean_curve(self.seeds[PUBLISHED])
        self.target = self.published[-1]

    def share_of_compute(self, curve: Curve, cost: str = "flops") -> float:
        """The compute of `curve` over the published recipe's, at the best score that both reach."""
        common = max(min(score.distance for score in each) for each in (curve, self.published))
        return compute_to_reach(curve, common, cost) / compute_to_reach(self.published, common, cost)

    def table(self) -> list[str]:
        rows = [
            self._row(f"{recipe}, mean", rate, mean_curve(self.seeds[recipe]))
            for recipe, rate in self.rates.items()
        ]
        rows += [
            self._row(f"{run.recipe}, seed {run.seed}", run.lr, curve) for run, curve in self.curves.items()
        ]
        titles = (
            "Run",
            "Learning rate",
            "Final distance",
            "TFLOP",
            *(f"Compute for an equal score, {each}" for each in COSTS.values()),
        )
        return markdown_table([titles, *rows])

    def _row(self, name: str, lr: float, curve: Curve) -> list[str]:
        needed = [f"{self.share_of_compute(curve, cost):.0%}" for cost in COSTS]
        return [name, f"{lr:g}", f"{curve[-1].distance:.2f}", f"{curve[-1].flops / TERA:.1f}", *needed]

    def chart(self) -> Figure:
        figure = Figure(figsize=(11, 4.2), layout="constrained")
        for axes, (cost, title) in zip(figure.subplots(1, 2, sharey=True), COSTS.items(), strict=True):
            self._draw(axes, cost)
            axes.set(xscale="log", yscale="log", xlabel=f"Training compute {title}, TFLOP")
            for axis in axes.xaxis, axes.yaxis:
                axis.set_major_formatter("{x:g}")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.yaxis.set_minor_formatter("{x:g}")
            axes.grid(which="both", color="#eeeeee")
        figure.axes[0].set_ylabel("Fréchet distance")
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
        return figure

    def _draw(self, axes: Axes, cost: str) -> None:
        for recipe, colour in zip(CONFIGS, ("black", "#D55E00"), strict=True):
            curves = self.seeds[recipe]
            compute = [getattr(score, cost) / TERA for score in curves[0]]
            distances = np.array([[score.distance for score in curve] for curve in curves])
            label = f"{recipe}: mean and range of {len(curves)} seeds"
            axes.plot(compute, distances.mean(0), "o-", color=colour, linewidth=2, markersize=4, label=label)
            axes.fill_between(
                compute, distances.min(0), distances.max(0), color=colour, alpha=0.2, linewidth=0
            )
        pens = (pen for pen in PENS if pen.colour not in ("#000000", "#D55E00"))
        alone = ((run, curve) for run, curve in self.curves.items() if run.recipe in METHODS)
        for (run, curve), pen in zip(alone, pens, strict=False):
            points = np.array([(getattr(score, cost) / TERA, score.distance) for score in curve]).T
            style = (0, pen.dashes) if pen.dashes else "-"
            axes.plot(*points, color=pen.colour, linestyle=style, linewidth=1, label=f"{run.recipe} alone")
        axes.axhline(self.target.distance, color="grey", linestyle=":", label="published, at its end")
        axes.axvline(self.target.flops / TERA / 2, color="grey", linestyle="--", label="half its compute")

    def verdict(self) -> str:
        fast, goal = mean_curve(self.seeds[FAST]), self.target.distance
        if min(score.distance for score in fast) > goal:
            outcome = "does not reach"
        else:
            share = compute_to_reach(fast, goal, "flops") / self.target.flops
            outcome = f"needs {share:.0%} of the compute to reach"
        return f"The fast recipe {outcome} the published one's final distance of {goal:.2f}."
