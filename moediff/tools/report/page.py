"""From runs to the page."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from moediff import __version__
from moediff.config.dotted import UntrustedCodeError
from moediff.engine.metric_names import MAIN_LOSSES, THROUGHPUT
from moediff.errors import UserError, is_out_of_memory
from moediff.files import prepare_out_file, replacing
from moediff.inference.loading import DEFAULT_OPTIONS, OpenOptions
from moediff.tools.report.charts import HOTTEST, PENS, Pen, curve_chart, load_chart, shade
from moediff.tools.report.embedded_images import previews
from moediff.tools.report.experts import Experts, study_experts
from moediff.tools.report.quality import comparisons, differing_keys
from moediff.tools.report.routing import LEVELS
from moediff.tools.report.runs import Run, differences, open_runs, summarize

logger = logging.getLogger(__name__)

MAIN_CURVES = {"loss": "Training loss", "held_out/loss": "Held-out loss"}
PROGRESS_CURVES = {THROUGHPUT: "Images per second", "grad_norm": "Gradient norm"}

TEMPLATES = Environment(
    loader=PackageLoader("moediff.tools.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
TEMPLATES.globals.update(shade=shade, hottest=HOTTEST, levels=LEVELS)


@dataclass(frozen=True)
class Chapter:
    """All that the page says of one run."""

    run: Run
    pen: Pen
    summary: dict[str, str]
    previews: dict[int, str | None]
    preview_count: int
    prompts: list[str]
    load_charts: dict[str, str]
    experts: Experts | None
    why_not_measured: str


def write_report(
    paths: Sequence[str | Path], out: Path, samples: int, options: OpenOptions = DEFAULT_OPTIONS
) -> None:
    if len(paths) > len(PENS):
        raise UserError(f"A report can tell {len(PENS)} runs apart, not {len(paths)}. Give fewer.")
    runs = open_runs(paths, options.trust_code)
    prepare_out_file(out, ".html", ".htm")
    chapters = [_chapter(run, pen, samples, options) for run, pen in zip(runs, PENS, strict=False)]
    groups = comparisons({chapter.pen: chapter.run.history.scores for chapter in chapters})
    if keys := differing_keys(groups):
        logger.warning("The scores differ in their settings (%s), and are not compared.", ", ".join(keys))
    page = TEMPLATES.get_template("page.html").render(
        version=__version__,
        chapters=chapters,
        differences=differences(runs),
        comparisons=groups,
        differing_keys=keys,
        progress_charts=_progress_charts(chapters),
        **_loss_charts(chapters),
    )
    with replacing(out) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")  # A path may not be valid UTF-8.


def _chapter(run: Run, pen: Pen, samples: int, options: OpenOptions) -> Chapter:
    for note in run.notes:
        logger.warning("%s: %s", run.name, note)
    experts: Experts | None = None
    reason = ""
    try:
        experts = study_experts(run, samples, options)
    except UntrustedCodeError:
        raise
    except UserError as error:
        reason = str(error)
    except (RuntimeError, MemoryError) as error:  # The run may still be training on the same GPU.
        if not is_out_of_memory(error):
            raise
        reason = "The model does not fit in the free memory. DS_ACCELERATOR=cpu keeps it off the GPU."
    logger.info("%s: %s", run.name, experts.method if experts else f"Routing is not measured. {reason}")
    prompts = run.value("sample", "prompts") or []
    load_charts = {block: load_chart(load) for block, load in run.history.loads.items()}
    return Chapter(run, pen, summarize(run), *previews(run.folder), prompts, load_charts, experts, reason)


def _progress_charts(chapters: Sequence[Chapter]) -> dict[str, str]:
    charts = {}
    for name, title in PROGRESS_CURVES.items():
        logged = (each for each in chapters if name in each.run.history.progress)
        if curves := {each.pen: each.run.history.progress[name] for each in logged}:
            charts[title] = curve_chart(curves, is_noisy=True)
    return charts


def _loss_charts(chapters: Sequence[Chapter]) -> dict[str, Any]:
    """The main charts, those of the losses' terms, and the runs that lack a main one."""
    histories = {chapter.pen: chapter.run.history.curves for chapter in chapters}
    charts = {
        name: curve_chart(
            {pen: curves[name] for pen, curves in histories.items() if name in curves},
            is_noisy=not name.startswith("held_out/"),
        )
        for name in dict.fromkeys(name for curves in histories.values() for name in curves)
    }
    main = {name: f"Main loss ({name})" for name in MAIN_LOSSES} | MAIN_CURVES
    return {
        "main_charts": {title: charts[name] for name, title in main.items() if name in charts},
        "term_charts": {name: chart for name, chart in charts.items() if name not in main},
        "lacking": {
            title: [chapter.run.name for chapter in chapters if name not in chapter.run.history.curves]
            for name, title in MAIN_CURVES.items()
        },
    }
