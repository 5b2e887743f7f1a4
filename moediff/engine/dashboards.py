"""Logging the metrics and the previews to TensorBoard and Weights & Biases."""

import json
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from moediff.config.schema import LogConfig, RunConfig
from moediff.engine.metric_names import DISTANCE, MODEL_FLOPS, SETTINGS, TEACHER_FLOPS
from moediff.engine.recipe_outputs import Preview
from moediff.errors import UserError
from moediff.files import json_checksum, replacing

TAG_LENGTH = 80


class Dashboard(Protocol):
    def scalars(self, step: int, values: dict[str, float]) -> None: ...

    def score(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Plot the score among the step's `metrics` against steps and against compute."""

    def preview(self, step: int, preview: Preview) -> None: ...

    def close(self, has_failed: bool) -> None: ...


def check_installed(config: LogConfig) -> None:
    for key, package in ("tensorboard", "tensorboard"), ("wandb_project", "wandb"):
        if getattr(config, key) and find_spec(package) is None:
            raise UserError(f"log.{key} needs the package {package}. Install it, or leave the key out.")


def openers(
    run: Path, config: RunConfig, step: int, compute: Mapping[str, float]
) -> dict[str, Callable[[], Dashboard]]:
    """For each dashboard that the config asks for, a function that opens it.

    The run has done `step` updates, at the cost of the metrics in `compute`.
    """
    wanted: dict[str, Callable[[], Dashboard]] = {}
    if config.log.tensorboard:
        wanted["TensorBoard"] = partial(TensorBoard, run, step, compute)
    if config.log.wandb_project:
        wanted["wandb"] = partial(Wandb, run, config)
    return wanted


def score_name(metrics: Mapping[str, Any]) -> str:
    """It ends in a checksum of the settings, so that only comparable scores share a chart."""
    return f"frechet_distance-{json_checksum(metrics[SETTINGS]):08x}"


def compute_axes(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The FLOPs so far, without and with the teacher's. It is empty if they are unknown."""
    if MODEL_FLOPS not in metrics:
        return {}
    return {"model": metrics[MODEL_FLOPS], "total": metrics[MODEL_FLOPS] + metrics[TEACHER_FLOPS]}


class TensorBoard:
    def __init__(self, run: Path, step: int, compute: Mapping[str, float]) -> None:
        self.folder = run / "tensorboard"
        self.writer = self._open(self.folder, step)
        # TensorBoard's only axis is the step, so each axis of compute is a run whose steps are GFLOPs.
        self.by_compute: dict[str, Any] = {}
        for axis, flops in compute_axes(compute).items():
            if self._folder_of(axis).exists():
                self.by_compute[axis] = self._open(self._folder_of(axis), round(flops / 1e9))

    @staticmethod
    def _open(folder: Path, done: int) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what was logged after the checkpoint that the run resumes from.
        return SummaryWriter(str(folder), purge_step=done + 1, flush_secs=30)

    def _folder_of(self, axis: str) -> Path:
        return self.folder / f"by_{axis}_gflops"

    def score(self, step: int, metrics: Mapping[str, Any]) -> None:
        name = score_name(metrics)
        self.writer.add_scalar(f"eval/{name}", metrics[DISTANCE], step)
        self.writer.add_text(f"eval/{name}", f"    {json.dumps(metrics[SETTINGS])}", step)
        for axis, flops in compute_axes(metrics).items():
            if axis not in self.by_compute:
                self.by_compute[axis] = self._open(self._folder_of(axis), -1)
            tag = f"eval_by_{axis}_gflops/{name}"
            self.by_compute[axis].add_scalar(tag, metrics[DISTANCE], round(flops / 1e9))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def preview(self, step: int, preview: Preview) -> None:
        images = {"preview": preview.grid}
        for number, (caption, image) in enumerate(preview.captioned):
            # A slash would open a group, and TensorBoard reads text as Markdown unless it is indented.
            tag = (
                f"captioned/{number:02d} {' '.join(caption.replace('/', '∕').split())[:TAG_LENGTH]}".rstrip()
            )
            images[tag] = image
            self.writer.add_text(tag, "\n".join(f"    {line}" for line in caption.splitlines()), step)
        for tag, image in images.items():
            self.writer.add_image(tag, np.asarray(image.convert("RGB")), step, dataformats="HWC")

    def close(self, has_failed: bool) -> None:
        for writer in (self.writer, *self.by_compute.values()):
            writer.close()


class Wandb:
    def __init__(self, run: Path, config: RunConfig) -> None:
        import wandb

        id_file = run / "wandb-id"
        if not id_file.exists():
            with replacing(id_file) as draft:
                draft.write_text(secrets.token_hex(8))
        self.image = wandb.Image
        self.run = wandb.init(
            project=config.log.wandb_project,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=run,
            settings=wandb.Settings(quiet=True, console="off"),
        )
        self.run.config.update(config.model_dump(mode="json"), allow_val_change=True)
        # wandb's own step cannot go back, and ours does after a crash or a rollback.
        self.run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def score(self, step: int, metrics: Mapping[str, Any]) -> None:
        name = score_name(metrics)
        values = {"step": step, f"eval/{name}": metrics[DISTANCE]}
        for axis, flops in compute_axes(metrics).items():
            along, chart = f"compute/{axis}_flops", f"eval_by_{axis}_flops/{name}"
            self.run.define_metric(chart, step_metric=along)
            values |= {along: flops, chart: metrics[DISTANCE]}
        self.run.summary[f"eval_settings/{name}"] = json.dumps(metrics[SETTINGS])
        self.run.log(values)

    def preview(self, step: int, preview: Preview) -> None:
        values = {"step": step, "preview": self.image(preview.grid)}
        if preview.captioned:
            values["captioned"] = [self.image(image, caption=text) for text, image in preview.captioned]
        self.run.log(values)

    def close(self, has_failed: bool) -> None:
        self.run.finish(exit_code=int(has_failed))
