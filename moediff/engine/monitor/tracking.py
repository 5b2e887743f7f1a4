"""Reporting progress: the progress bar, log lines, metrics.jsonl, previews and dashboards."""

import json
import logging
import shutil
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from moediff.config.loading import dump_config
from moediff.config.schema import RunConfig
from moediff.console import progress_bar
from moediff.engine.dashboards import Dashboard, openers
from moediff.engine.metric_names import MAIN_LOSSES, SETTINGS, THROUGHPUT
from moediff.engine.monitor.log import never_fatal
from moediff.engine.monitor.metrics import Metrics, compute_metrics
from moediff.engine.recipe_outputs import Preview
from moediff.engine.trainer import Trainer
from moediff.errors import explain_os_errors
from moediff.files import replacing

logger = logging.getLogger(__name__)

ON_THE_BAR = {"shown_by_progress_bar": True}
DISCARDED_METRICS = "metrics-discarded.jsonl"
CONFIG_HEADER = b"# Written by moediff, and replaced at every start.\n"


class Tracker:
    """Records a run's progress from `step` on. It runs on rank 0, as a context manager."""

    def __init__(self, run: Path, trainer: Trainer, sizes: Metrics) -> None:
        """`sizes` are the model's, and go into every line."""
        config, timetable, step = trainer.config, trainer.timetable, trainer.progress.step
        self.timetable, self.sizes = timetable, sizes
        self.run, self.config, self.metrics_file = run, config, run / "metrics.jsonl"
        _write_config(run / "config.yaml", config)
        self._forget_metrics_after(step)
        self.bar = progress_bar("step")
        self.task = self.bar.add_task("", total=timetable.steps, completed=step)
        self.dashboards: dict[str, Dashboard] = {}
        for name, open_dashboard in openers(run, config, step, compute_metrics(trainer)).items():
            with never_fatal(f"start {name}"):
                self.dashboards[name] = open_dashboard()

    def __enter__(self) -> "Tracker":
        self.bar.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()
        self._tell_dashboards(lambda dashboard: dashboard.close(has_failed=error is not None))

    def count_step(self, step: int, lr: float) -> None:
        self.bar.update(self.task, completed=step)
        epoch = self.timetable.epochs_after(step - 1)
        if self.config.train.epochs and epoch > self.timetable.epochs_after(step - 2):
            logger.info("Epoch %d began with step %d, at lr %.3g", epoch + 1, step, lr, extra=ON_THE_BAR)

    def record_step(self, step: int, metrics: Metrics, batch: str = "") -> None:
        metrics = metrics | self.sizes
        with explain_os_errors(f"write {self.metrics_file}"), self.metrics_file.open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        self._log_step(step, metrics, batch)
        scalars = {name: value for name, value in metrics.items() if not isinstance(value, list)}
        self._tell_dashboards(lambda dashboard: dashboard.scalars(step, scalars))

    def record_score(self, step: int, metrics: Metrics) -> None:
        """Add to the line of the present step. A step that was trained without `eval.every` may have none."""
        lines = self.metrics_file.read_bytes().splitlines()
        has_line = lines and not _is_up_to(lines[-1], step - 1)
        line = lines.pop() if has_line else json.dumps({"step": step}).encode()
        record = json.loads(line)
        if record.get(SETTINGS, metrics[SETTINGS]) != metrics[SETTINGS]:
            self._discard([line])
        self._write_lines([*lines, json.dumps(record | metrics).encode()])
        self._tell_dashboards(lambda dashboard: dashboard.score(step, metrics))

    def _log_step(self, step: int, metrics: Metrics, batch: str) -> None:
        total_steps, speed = self.timetable.steps, metrics[THROUGHPUT]
        seconds, epochs = (
            self.config.train.global_batch_size / speed,
            float(step / self.timetable.steps_per_epoch),
        )
        left, in_epoch = (
            timedelta(seconds=round(steps * seconds))
            for steps in (total_steps - step, -epochs % 1 * self.timetable.steps_per_epoch)
        )
        epoch_left = f" ({min(left, in_epoch)} left)" if self.config.train.epochs else ""
        status = f"{_describe_model(metrics)}  {speed:,.1f} images/s  {left} left"
        self.bar.update(self.task, description=status)
        details = (
            f"{step * 100 // total_steps}% done  epoch {epochs:.2f}{epoch_left}  lr {metrics['lr']:.3g}  "
            f"{seconds:.3g} s a step  data wait {metrics['speed/data_wait']:.0%}  {batch}"
        )
        logger.info("step %d/%d  %s  %s", step, total_steps, status, details.rstrip(), extra=ON_THE_BAR)
        if names := [name.removeprefix("median/") for name in metrics if name.startswith("median/")]:
            values = (
                f"{name} {metrics[f'median/{name}']:.4g} ({metrics[f'mean/{name}']:.4g})" for name in names
            )
            logger.info("  median (mean): %s", "  ".join(values), extra=ON_THE_BAR)
        if "held_out/loss" in metrics:
            logger.info("Held-out loss at step %d: %.4f", step, metrics["held_out/loss"])

    def record_preview(self, step: int, preview: Preview, weights: str) -> None:
        path = self.run / "previews" / f"step-{step:08d}.png"
        metadata = PngInfo()
        metadata.add_text("weights", weights)
        with replacing(path) as draft:
            draft.parent.mkdir(exist_ok=True)
            preview.grid.save(draft, pnginfo=metadata)
        logger.info("Preview: %s (%s weights)", path, weights)
        self._tell_dashboards(lambda dashboard: dashboard.preview(step, preview))

    def _tell_dashboards(self, tell: Callable[[Dashboard], None]) -> None:
        for name, dashboard in self.dashboards.items():
            with never_fatal(f"write to {name}"):
                tell(dashboard)

    def _forget_metrics_after(self, step: int) -> None:
        """Move the metrics of later steps to another file, because those steps will be trained again."""
        lines = self.metrics_file.read_bytes().splitlines() if self.metrics_file.exists() else []
        if dropped := [line for line in lines if not _is_up_to(line, step)]:
            self._discard(dropped)
        self._write_lines([line for line in lines if _is_up_to(line, step)])

    def _discard(self, lines: list[bytes]) -> None:
        with explain_os_errors(f"write in {self.run}"), (self.run / DISCARDED_METRICS).open("ab") as file:
            file.writelines(line + b"\n" for line in lines)

    def _write_lines(self, lines: list[bytes]) -> None:
        with replacing(self.metrics_file) as draft:
            draft.write_bytes(b"".join(line + b"\n" for line in lines))


def _describe_model(metrics: Metrics) -> str:
    """The main loss, which auxiliary ones would hide in the total, and the largest load in any block."""
    name = next((name for name in MAIN_LOSSES if name in metrics), "loss")
    title = name if name == "loss" else f"{name} loss"
    loss = f"{title} {metrics.get(f'median/{name}', metrics[name]):.4f}"
    loads = [value for key, value in metrics.items() if key.startswith("busiest_expert/")]
    return f"{loss}  busiest expert {max(loads):.1f}×" if loads else loss


def _write_config(path: Path, config: RunConfig) -> None:
    with replacing(path) as draft:
        if path.exists() and not path.read_bytes().startswith(CONFIG_HEADER):
            backup = shutil.copy(path, path.with_name(f"config-before-{time.strftime('%Y%m%d-%H%M%S')}.yaml"))
            logger.warning("%s now holds the run's resolved settings. Your file is kept as %s.", path, backup)
        draft.write_bytes(CONFIG_HEADER + dump_config(config).encode())


def _is_up_to(line: bytes, step: int) -> bool:
    try:
        return json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False
