"""The plots. They hold no user text: legends and titles are in the page, where the reader's fonts apply."""

import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, EngFormatter, MaxNLocator

from moediff.tools.report.embedded_images import data_url
from moediff.tools.report.history import Series, smoothed


class Pen(NamedTuple):
    colour: str
    dashes: tuple[int, ...]


# Okabe and Ito's colours for colour-blind readers, less the yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
PENS = [Pen(colour, dashes) for dashes in ((), (4, 2), (1, 1), (4, 1, 1, 1)) for colour in COLOURS]
HEAT = "Blues"
HOTTEST = 3  # The load at which the shade is darkest, as a multiple of an even share.


def curve_chart(curves: Mapping[Pen, Series], is_noisy: bool) -> str:
    figure, axes = _figure()
    for pen, curve in curves.items():
        steps, columns = curve.points()
        values, dashes = columns[:, 0], (0, pen.dashes) if pen.dashes else "-"
        if is_noisy:
            axes.plot(steps, values, color=pen.colour, alpha=0.22, linewidth=0.7)
            values = smoothed(values)
        marker = "." if len(steps) < (2 if is_noisy else 30) else ""
        axes.plot(steps, values, color=pen.colour, linestyle=dashes, linewidth=1.5, marker=marker)
    _scale_and_rule(axes)
    return _rendered(figure)


def score_chart(curves: Mapping[Pen, Sequence[tuple[float, float]]], unit: str, is_count: bool) -> str:
    """Each curve is a list of (cost, score). The cost is in `unit`."""
    figure, axes = _figure()
    for pen, points in curves.items():
        dashes = (0, pen.dashes) if pen.dashes else "-"
        costs, scores = np.reshape(points, (-1, 2)).T
        axes.plot(costs, scores, color=pen.colour, linestyle=dashes, linewidth=1.5, marker=".")
    axes.set_xlabel(unit)
    axes.set_xlim(left=0)
    if not is_count:
        axes.xaxis.set_major_locator(AutoLocator())
    _scale_and_rule(axes)
    return _rendered(figure)


def _scale_and_rule(axes: Axes) -> None:
    low, high = axes.dataLim.intervaly
    if low > 0 and high > 10 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(color="#e6e6e6", linewidth=0.6)


def load_chart(load: Series) -> str:
    figure, axes = _figure()
    steps, shares = load.points()
    experts = shares.shape[1]
    # A lone step would have no width.
    edges = np.concatenate([[max(0, 2 * steps[0] - steps[1]) if len(steps) > 1 else 0], steps])
    mesh = axes.pcolormesh(edges, np.arange(experts + 1) - 0.5, shares.T * experts, cmap=HEAT)
    mesh.set_clim(0, HOTTEST)
    axes.set_ylabel("expert")
    axes.invert_yaxis()
    axes.yaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    figure.colorbar(mesh, label="load ÷ even share", ticks=range(HOTTEST + 1), extend="max")
    return _rendered(figure)


def shade(load: float) -> tuple[str, str]:
    """The background and text colours of a table cell. `load` is a multiple of an even share."""
    heat = min(float(load) / HOTTEST, 1.0)
    return to_hex(colormaps[HEAT](heat)), "#fff" if heat > 0.68 else "#111"


def _figure() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.8, 3.1), dpi=190, layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure, axes


def _rendered(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", metadata={"Software": None})
    return data_url(file.getvalue(), "png")
