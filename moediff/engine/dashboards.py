"""Logging the metrics and the previews to TensorBoard and Weights & Biases."""

import secrets
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import numpy as np

from moediff.config.schema import LogConfig, RunConfig
from moediff.engine.recipe_outputs import Preview
from moediff.errors import UserError
from moediff.files import replacing

TAG_LENGTH = 80


class Dashboard(Protocol):
    def scalars(self, step: int, values: dict[str, float]) -> None: ...

    def preview(self, step: int, preview: Preview) -> None: ...

    def close(self, has_failed: bool) -> None: ...


def check_installed(config: LogConfig) -> None:
    for key, package in ("tensorboard", "tensorboard"), ("wandb_project", "wandb"):
        if getattr(config, key) and find_spec(package) is None:
            raise UserError(f"log.{key} needs the package {package}. Install it, or leave the key out.")


def openers(run: Path, config: RunConfig, step: int) -> dict[str, Callable[[], Dashboard]]:
    """For each dashboard that the config asks for, a function that opens it after `step` updates."""
    wanted: dict[str, Callable[[], Dashboard]] = {}
    if config.log.tensorboard:
        wanted["TensorBoard"] = partial(TensorBoard, run, step)
    if config.log.wandb_project:
        wanted["wandb"] = partial(Wandb, run, config)
    return wanted


class TensorBoard:
    def __init__(self, run: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what was logged after the checkpoint that the run resumes from.
        self.writer = SummaryWriter(str(run / "tensorboard"), purge_step=step + 1, flush_secs=30)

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
        self.writer.close()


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

    def preview(self, step: int, preview: Preview) -> None:
        values = {"step": step, "preview": self.image(preview.grid)}
        if preview.captioned:
            values["captioned"] = [self.image(image, caption=text) for text, image in preview.captioned]
        self.run.log(values)

    def close(self, has_failed: bool) -> None:
        self.run.finish(exit_code=int(has_failed))
