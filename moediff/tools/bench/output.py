"""A benchmark's results as a table, as JSON and as a plot."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from moediff import __version__
from moediff.console import markdown_table
from moediff.distributed.device import hardware_name, processor_name
from moediff.files import replacing, write_json
from moediff.tools.bench.measuring import FLOOR, Bench, Result

FORMAT_VERSION = 1

# A field of `Row` → its heading and its format.
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "milliseconds": ("ms", lambda value: f"{value:.2f}" if value < 100 else f"{value:.0f}"),
    "spread": ("IQR", "{:.0%}".format),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "tflops": ("TFLOP/s", "{:.3g}".format),
    "over_floor": ("× floor", "{:.2f}".format),
    "over_dense": ("× dense", "{:.2f}".format),
    "saved_bytes": ("saved MiB", lambda value: f"{value / 2**20:.1f}"),
    "peak_bytes": ("peak MiB", lambda value: f"{value / 2**20:.1f}"),
    "host_reads": ("host reads", str),
    "all_to_all_share": ("all-to-all", "{:.0%}".format),
}


def conditions(bench: Bench) -> dict[str, Any]:
    device = bench.cluster.device
    return {
        "hardware": hardware_name(device) if device.type == "cuda" else processor_name(),
        "ranks": bench.cluster.ranks,
        "threads": torch.get_num_threads(),
        "precision": str(bench.dtype).removeprefix("torch."),
        "compiled": bench.compiled,
        "rounds": bench.rounds,
        "torch": torch.__version__,
        "moediff": __version__,
    }


def describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in settings.items())


def table(result: Result) -> str:
    """Markdown that reads well on a terminal too."""
    shown = [key for key in COLUMNS if any(getattr(row, key) is not None for row in result.rows)]
    lines = [["", *(COLUMNS[key][0] for key in shown)]]
    for row in result.rows:
        values = {key: getattr(row, key) for key in shown}
        lines.append(
            [row.name, *("" if value is None else COLUMNS[key][1](value) for key, value in values.items())]
        )
    heading = describe(result.settings)
    if result.imbalance is not None:
        heading += f"; the busiest expert has {result.imbalance:.2f} times the mean load"
    left_out = [f"- {name} is left out: {reason}." for name, reason in result.left_out.items()]
    return "\n".join([heading, "", *markdown_table(lines), *[""] * bool(left_out), *left_out, ""])


def write(path: Path, about: dict[str, Any], results: list[Result]) -> None:
    """Write `path` with the suffixes .json and .png."""
    content = {"format_version": FORMAT_VERSION, **about, "cases": list(map(asdict, results))}
    write_json(path.with_suffix(".json"), content)
    with replacing(path.with_suffix(".png")) as draft:
        _plot(about, results).savefig(draft, dpi=120)


def _plot(about: dict[str, Any], results: list[Result]) -> Figure:
    """A group of bars for each case, labelled with the settings in which the cases differ."""
    first = results[0].settings
    varied = [key for key in first if any(result.settings[key] != first[key] for result in results)]
    names = list(dict.fromkeys(row.name for result in results for row in result.rows))
    figure = Figure((10, min(1.8 + 0.2 * (len(names) + 1) * len(results), 200)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(names) + 1)
    for index, name in enumerate(names):
        rows = {case: row for case, result in enumerate(results) for row in result.rows if row.name == name}
        bars = axes.barh(
            [case + (index - (len(names) - 1) / 2) * height for case in rows],
            [row.tokens_per_second for row in rows.values()],
            height,
            label=name,
            color="lightgrey" if name == FLOOR else None,
        )
        axes.bar_label(bars, [f"{row.over_floor:.2f}×" for row in rows.values()], padding=3, fontsize=8)
    labels = ["\n".join(describe({key: result.settings[key]}) for key in varied) for result in results]
    axes.set_yticks(range(len(results)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("tokens/s on each rank, forward and backward; labels give the time over the floor's")
    fixed = describe({key: value for key, value in first.items() if key not in varied})
    figure.suptitle(f"{about['hardware']}, {about['precision']}\n{fixed}", fontsize=10)
    figure.legend(loc="outside right center", frameon=False)
    return figure
