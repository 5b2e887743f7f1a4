"""Loading a trainer's state from a checkpoint, and collecting it for one."""

from collections.abc import Iterator
from dataclasses import asdict

import torch

from moediff.checkpoint.manifest import RunState
from moediff.checkpoint.reader import Checkpoint, RangeReader
from moediff.checkpoint.writer import Piece
from moediff.engine.optim.optimizer_state import optimizer_pieces, restore_optimizer
from moediff.engine.recent_values import Window
from moediff.engine.trainer import Trainer
from moediff.engine.zero import internals
from moediff.engine.zero.loss_scale import LossScale
from moediff.errors import UserError
from moediff.models.modules import stored_buffers


def load_unsaved(trainer: Trainer) -> None:
    """Load what no checkpoint holds: the frozen models, and the frozen part of the trained one."""
    for name, source in trainer.job.frozen_models.items():
        trainer.frozen[name].load_frozen(source.read)
        trainer.frozen[name].load_buffers(source.read)
    if trainer.model.frozen or not trainer.job.saves_buffers:
        read = (trainer.job.frozen_weights or trainer.job.initial_weights)()
        trainer.model.load_frozen(read)
        trainer.model.load_buffers(read)
        if trainer.average:
            trainer.average.load_frozen(read)


def initialize(trainer: Trainer, read: RangeReader) -> None:
    """Set the state before the first step. Like `restore`, it runs no collective; `Trainer.publish` does."""
    _load_weights(trainer, read)
    for shard, average in zip(trainer.model.stage.owned, trainer.ema.values, strict=True):
        average.copy_(shard.weights)


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Replace the whole state, including whatever a damaged checkpoint has left half loaded."""
    _load_weights(trainer, lambda name, start, stop: checkpoint.read(f"weights/{name}", start, stop))
    trainer.progress = checkpoint.run.progress.model_copy()
    trainer.restore_compute(checkpoint.run.compute)
    trainer.window = Window(checkpoint.run.log_window if trainer.config.log.median else {})
    if trainer.loss_scale and checkpoint.run.loss_scale:
        trainer.loss_scale = LossScale(**checkpoint.run.loss_scale)
    has_average = trainer.config.ema.enabled and any(key.startswith("ema/") for key in checkpoint.tensors)
    for shard, average in zip(trainer.model.stage.owned, trainer.ema.values, strict=True):
        key = f"ema/{shard.name}"
        average.copy_(checkpoint.read(key, shard.start, shard.stop) if has_average else shard.weights)
    restore_optimizer(trainer.model.optimizer, trainer.model.stage.held, checkpoint)
    trainer.model.counters.restore(checkpoint.run.optimizer_groups)


def _load_weights(trainer: Trainer, read: RangeReader) -> None:
    """Fill the fp32 masters rather than the model, which with 16-bit weights would round them."""
    for shard in trainer.model.stage.held:
        shard.weights.copy_(read(shard.name, shard.start, shard.stop))
    if trainer.job.saves_buffers:
        trainer.model.load_buffers(read)


def check_published(trainer: Trainer) -> None:
    """The model must compute with the weights that were loaded, wherever DeepSpeed has put their masters."""
    placements = {placement.name: placement for placement in trainer.model.placements}
    for shard in trainer.model.stage.held:
        start, weights = internals.local_range(placements[shard.name])
        used = weights[shard.start - start : shard.stop - start]
        if not torch.allclose(used, shard.weights.to(used), rtol=0, atol=0, equal_nan=True):
            raise UserError(
                f"The model would not compute with the {shard.name} that was loaded: DeepSpeed has laid out "
                "its shards in a way that moediff does not know.\nNothing was trained. Leave out "
                "parallel.deepspeed_config, and check DeepSpeed's version against moediff's requirements."
            )


def state_pieces(trainer: Trainer) -> Iterator[Piece]:
    """This rank's part of a checkpoint, as views of the live state."""
    for shard, average in zip(trainer.model.stage.owned, trainer.ema.values, strict=True):
        yield Piece(f"weights/{shard.name}", shard.whole_shape, shard.start, shard.weights)
        if trainer.config.ema.enabled:
            yield Piece(f"ema/{shard.name}", shard.whole_shape, shard.start, average)
    yield from optimizer_pieces(trainer.model.optimizer, trainer.model.stage.owned)
    if trainer.cluster.is_main:
        buffers = stored_buffers(trainer.model.module) if trainer.job.saves_buffers else {}
        for prefix, tensors in (("weights", buffers), ("constants", trainer.job.constants)):
            for name, values in tensors.items():
                if values.numel():
                    yield Piece(f"{prefix}/{name}", values.shape, 0, values)


def run_state(trainer: Trainer) -> RunState:
    network = trainer.job.network
    return RunState(
        progress=trainer.progress.model_copy(),
        data_fingerprint=trainer.job.examples.fingerprint,
        loss_scale=asdict(trainer.loss_scale) if trainer.loss_scale else None,
        model_class=network.class_name,
        architecture=network.architecture,
        config=trainer.config.model_dump(mode="json"),
        class_names=trainer.job.class_names,
        optimizer_groups=trainer.model.counters.changed(),
        log_window=trainer.window.values(),
        compute=trainer.compute_so_far(),
    )
