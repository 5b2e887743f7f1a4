"""Models as diffusers or peft load them, made from finished checkpoints."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moediff.checkpoint.folders import UNFINISHED_SUFFIX, checkpoint_folder, snapshot_folder
from moediff.checkpoint.weight_writer import EVERYTHING, Share
from moediff.convert.export_notes import write_network
from moediff.engine.job import OWN_CHECKPOINT
from moediff.engine.trainer import Trainer
from moediff.errors import TrainingError, UserError, summary
from moediff.families.base.stored import WeightsName
from moediff.files import flush_to_disk
from moediff.inference.loading import open_model
from moediff.output_folders import finish_files

logger = logging.getLogger(__name__)


def snapshot_is_due(trainer: Trainer) -> bool:
    step = trainer.progress.step
    return step > 0 and trainer.timetable.is_due(step, trainer.config.snapshot.every)


def write_snapshot(trainer: Trainer, run: Path) -> None:
    """Write the current step's snapshot from its checkpoint, which must be on disk.

    All ranks call this together, and divide the files among them. Rank 0 then publishes the folder.
    """
    cluster, step = trainer.cluster, trainer.progress.step
    folder = snapshot_folder(run, step)
    draft = folder.with_suffix(UNFINISHED_SUFFIX)
    if cluster.gather(folder.exists() if cluster.is_main else None)[0]:
        return
    try:
        with cluster.together(), _explaining_failure(folder):
            _write(trainer, checkpoint_folder(run, step), draft)
        with cluster.together(), _explaining_failure(folder):
            if cluster.is_main:
                finish_files(draft)
                draft.rename(folder)
                flush_to_disk(folder.parent)
                logger.info("Snapshot: %s", folder)
    except TrainingError:
        if cluster.is_main:
            shutil.rmtree(draft, ignore_errors=True)
        cluster.gather(None)  # The launcher ends rank 0 as soon as another rank has left.
        raise


def write_whole_snapshot(
    checkpoint: Path, weights: WeightsName, folder: Path, share: Share = EVERYTHING
) -> None:
    write_network(open_model(checkpoint, weights, OWN_CHECKPOINT), folder, share)


@contextmanager
def _explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors, peft and diffusers each raise their own error for a full disk.
        raise TrainingError(
            f"Cannot write {folder}. {error if isinstance(error, UserError) else summary(error)}\n"
            "The step's checkpoint is intact. Repeat the command to resume from it."
        ) from error


def _write(trainer: Trainer, checkpoint: Path, draft: Path) -> None:
    job, cluster, component = trainer.job, trainer.cluster, trainer.config.snapshot.component
    # The EMA's files are dealt out from the last rank, so that even single files are written side by side.
    parts: list[tuple[WeightsName, Path, int]] = [("live", draft / component, cluster.rank)]
    if trainer.config.ema.enabled:
        parts.append(("ema", draft / f"{component}_ema", cluster.ranks - 1 - cluster.rank))
    for weights, folder, number in parts:
        if job.write_snapshot is None and job.network.is_built_in:  # A user's model is opened whole.
            write_whole_snapshot(checkpoint, weights, folder, Share(number, cluster.ranks))
        elif cluster.is_main:
            folder.mkdir(parents=True)
            (job.write_snapshot or write_whole_snapshot)(checkpoint, weights, folder)
