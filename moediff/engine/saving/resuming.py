"""Where a run starts: from its newest whole checkpoint, from a chosen one, or from the beginning."""

import logging
from pathlib import Path

from moediff.checkpoint.folders import list_checkpoints, previews_after, saved_after, set_aside, step_of
from moediff.checkpoint.reader import Checkpoint, readable_checkpoints
from moediff.config.optimizer import CURVES
from moediff.config.schema import RunConfig
from moediff.config.section import flatten, validate
from moediff.engine.saving.state import check_published, initialize, load_unsaved, restore
from moediff.engine.trainer import Trainer
from moediff.errors import DamagedCheckpointError, UserError, either
from moediff.models.modules import stored_buffers

logger = logging.getLogger(__name__)

DEFINING_KEYS = (
    "seed",
    "train.global_batch_size",
    "train.routing_group_size",
    "train.batch_reuse",
    "optimizer.name",
    "optimizer.no_muon",
    "validation.samples",
)


def load_starting_state(trainer: Trainer, run: Path) -> None:
    """Fill a new trainer. All ranks call this together, and follow rank 0's view of the folder."""
    cluster, names = trainer.cluster, None
    with cluster.together():
        if cluster.is_main:
            names = [folder.name for folder in _candidates(trainer.config, run)]
    candidates = [run / "checkpoints" / name for name in cluster.gather(names)[0]]

    with cluster.together():
        load_unsaved(trainer)
    if candidates:
        _resume(trainer, candidates)
    else:
        with cluster.together():
            initialize(trainer, trainer.job.initial_weights())
    trainer.publish()
    with cluster.together():
        check_published(trainer)

    with cluster.together():
        if cluster.is_main:
            _set_aside_later_steps(run, trainer.progress.step, is_restart=not candidates)


def _set_aside_later_steps(run: Path, step: int, is_restart: bool) -> None:
    later, metrics = saved_after(run, step), run / "metrics.jsonl"
    if is_restart and (later or previews_after(run, step) or (metrics.exists() and metrics.stat().st_size)):
        logger.warning(
            "%s has no checkpoint, so its run starts again from step 0. What it had logged is kept in %s.",
            run,
            set_aside(run, [*later, *previews_after(run, step)]),
        )
    elif later:
        place = set_aside(run, [*later, *previews_after(run, step)])
        logger.info("Moved %d later checkpoint(s) to %s.", len(set(map(step_of, later))), place)


def _candidates(config: RunConfig, run: Path) -> list[Path]:
    """The checkpoints to try, in order."""
    newest_first, step = list_checkpoints(run)[::-1], config.checkpoint.resume_step
    if step is None:
        return newest_first
    if _has_rolled_back(config, run):
        logger.info("This run has rolled back to step %d already, and goes on from where it got to.", step)
        return newest_first
    if chosen := [folder for folder in newest_first if step_of(folder) == step]:
        return chosen
    steps = f"Steps that work: {either(map(step_of, newest_first))}" if newest_first else "It has none"
    raise UserError(f"checkpoint.resume_step is {step}, but {run} has no such checkpoint. {steps}.")


def _has_rolled_back(config: RunConfig, run: Path) -> bool:
    """Whether the rollback was done already.

    A scheduler repeats commands, and a second rollback would undo all the work since the first.
    """
    if (newest := next(readable_checkpoints(run), None)) is None:
        return False
    stored = validate(type(config), newest.run.config)
    return (
        stored.checkpoint.resume_step == config.checkpoint.resume_step
        and stored.optimizer == config.optimizer
    )


def _resume(trainer: Trainer, candidates: list[Path]) -> None:
    for folder in candidates:
        try:
            with trainer.cluster.together():
                checkpoint = Checkpoint(folder, names_alternative=False)
                changes = _describe_changes(trainer, checkpoint)
                _check_shapes(trainer, checkpoint)
                restore(trainer, checkpoint)
        except DamagedCheckpointError as error:
            logger.warning("%s", error)
        else:
            logger.info("Resuming from %s%s.", folder, "".join(f"; {change}" for change in changes))
            if trainer.progress.step % trainer.timetable.reuse:
                logger.warning("The batch that was being reused is read again, without what was kept in it.")
            return
    raise UserError(
        f"Cannot resume: every checkpoint to try in {candidates[0].parent} is damaged.\n"
        "Restore one, or start a new run in another output_dir."
    )


def _describe_changes(trainer: Trainer, checkpoint: Checkpoint) -> list[str]:
    """The settings that differ from the checkpoint's.

    Changes that would make it a different run are refused.
    """
    job = trainer.job
    was, recipe_name = checkpoint.run.config.get("recipe"), getattr(job.config, "recipe", None)
    if was != recipe_name:
        raise UserError(
            f"Cannot resume from {checkpoint.folder}: its recipe is {was}, not {recipe_name}.\n"
            "Start the new run in another output_dir."
        )
    before, now = _settings(validate(type(job.config), checkpoint.run.config)), _settings(job.config)
    changes = {
        key: f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key)
    }
    refused = [change for key, change in changes.items() if key in DEFINING_KEYS or job.defines_run(key)]
    refused = refused or job.network.changes_since(checkpoint.run.architecture)
    if checkpoint.run.data_fingerprint != job.examples.fingerprint:
        refused.append("the data differ from those that it was trained on")
    if refused:
        raise UserError(
            f"Cannot resume from {checkpoint.folder}: {'; '.join(refused)}.\n"
            "Undo the change, or start a new run in another output_dir; init_from can take the weights along."
        )
    length = "train.steps" if job.config.train.steps else "train.epochs"
    if length in changes and job.config.optimizer.schedule in CURVES:
        changes[length] += ", so the learning rate jumps to the curve that ends there"
    return list(changes.values())


def _check_shapes(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """A user's code can change the model while the config stays the same."""
    trained = {
        each.name: each.whole_shape for each in trainer.model.placements if each.parameter.requires_grad
    }
    buffers = stored_buffers(trainer.model.module) if trainer.job.saves_buffers else {}
    shapes = trained | {name: buffer.shape for name, buffer in buffers.items() if buffer.numel()}
    now = {f"weights/{name}": list(shape) for name, shape in shapes.items()}
    before = {key: stored.shape for key, stored in checkpoint.tensors.items() if key.startswith("weights/")}
    if misfits := [key for key in before | now if before.get(key) != now.get(key)]:
        key = misfits[0]
        raise UserError(
            f"Cannot resume from {checkpoint.folder}: the model differs in {len(misfits)} saved tensor(s). "
            f"{key} was {before.get(key, 'not saved')} and is now {now.get(key, 'frozen or gone')}.\n"
            "Undo the change, or start a new run in another output_dir."
        )


def _settings(config: RunConfig) -> dict[str, object]:
    return flatten(config.model_dump(mode="json")) | {"train.routing_group_size": config.train.routing_group}
