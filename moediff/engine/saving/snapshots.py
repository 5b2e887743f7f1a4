"""Models as diffusers or peft load them, made from finished checkpoints."""

import logging
import shutil
from pathlib import Path

from moediff.checkpoint.folders import UNFINISHED_SUFFIX, checkpoint_folder, snapshot_folder
from moediff.engine.trainer import Trainer
from moediff.errors import TrainingError, UserError, summary
from moediff.files import flush_to_disk
from moediff.output_folders import finish_files

logger = logging.getLogger(__name__)


def snapshot_is_due(trainer: Trainer) -> bool:
    step = trainer.progress.step
    return step > 0 and trainer.timetable.is_due(step, trainer.config.snapshot.every)


def write_snapshot(trainer: Trainer, run: Path) -> None:
    """Write the current step's snapshot from its checkpoint, which must be on disk.

    Rank 0 does so while the other ranks wait.
    """
    step = trainer.progress.step
    folder = snapshot_folder(run, step)
    with trainer.cluster.together():
        if not trainer.cluster.is_main or folder.exists():
            return
        draft = folder.with_suffix(UNFINISHED_SUFFIX)
        try:
            _write(trainer, checkpoint_folder(run, step), draft)
            draft.rename(folder)
            flush_to_disk(folder.parent)
        # safetensors, peft and diffusers each raise their own error for a full disk.
        except Exception as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise TrainingError(
                f"Cannot write {folder}. {error if isinstance(error, UserError) else summary(error)}\n"
                "The step's checkpoint is intact. Repeat the command to resume from it."
            ) from error
        logger.info("Snapshot: %s", folder)


def _write(trainer: Trainer, checkpoint: Path, draft: Path) -> None:
    component = trainer.config.snapshot.component
    (draft / component).mkdir(parents=True)
    trainer.job.write_snapshot(checkpoint, "live", draft / component)
    if trainer.config.ema.enabled:
        (draft / f"{component}_ema").mkdir()
        trainer.job.write_snapshot(checkpoint, "ema", draft / f"{component}_ema")
    finish_files(draft)
