"""Saving in the background. Training waits for a copy to host memory, and for nothing else."""

import logging
import time
from pathlib import Path
from threading import Event, Thread
from typing import Any

import torch
from torch import Tensor

from moediff.checkpoint import writer
from moediff.checkpoint.best import Score, mark_best, steps_to_keep, write_score
from moediff.checkpoint.folders import UNFINISHED_SUFFIX, checkpoint_folder, prune_checkpoints
from moediff.checkpoint.manifest import RunState
from moediff.engine.saving.state import run_state, state_pieces
from moediff.engine.trainer import Trainer
from moediff.errors import TrainingError

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.02


class Saver:
    """Writes one checkpoint at a time.

    The ranks' writer threads synchronise through files, not collectives.
    """

    def __init__(self, trainer: Trainer, run: Path, eval_settings: dict[str, Any] | None = None) -> None:
        self.trainer, self.run, self.cluster = trainer, run, trainer.cluster
        self.eval_settings = eval_settings
        self._scored: dict[int, Score] = {}  # The newest score, by its step.
        self.saved_step, self.saved_at = trainer.progress.step, time.monotonic()
        self._host_copies: dict[str, Tensor] = {}  # Reused: fresh memory is several times slower to fill.
        self._thread = Thread()
        self._abandoned = Event()
        self._failure: str | None = None

    def is_due_by_clock(self) -> bool:
        minutes = self.trainer.config.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes

    def add_score(self, score: Score) -> None:
        """Keep the present step's score for its checkpoint. All ranks call this together."""
        step = self.trainer.progress.step
        self._scored = {step: score}
        if step == self.saved_step:
            self.wait()
            with self.cluster.together():
                if self.cluster.is_main:
                    write_score(checkpoint_folder(self.run, step), score)
                    self._prune()

    def save(self) -> None:
        """Start to save the present step, unless that has been done. All ranks call this together."""
        if self.trainer.progress.step == self.saved_step:
            return
        started = time.monotonic()
        self.wait()
        pieces = [self._copy_to_host(piece) for piece in state_pieces(self.trainer)]
        self.saved_step, self.saved_at = self.trainer.progress.step, time.monotonic()
        arguments = (
            pieces,
            run_state(self.trainer),
            self._scored.get(self.saved_step),
            self.saved_at - started,
        )
        self._thread = Thread(target=self._write, args=arguments, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Wait until the current save is on disk. All ranks call this together."""
        deadline = time.monotonic() + self.trainer.config.parallel.timeout_seconds
        while True:
            anyone_is_writing = self.cluster.gather(self._thread.is_alive() or None)
            with self.cluster.together():
                self.raise_if_failed()
                if anyone_is_writing and time.monotonic() > deadline:
                    raise TrainingError(f"Saving step {self.saved_step} outlasted parallel.timeout_seconds.")
            if not anyone_is_writing:
                return
            time.sleep(POLL_SECONDS)

    def raise_if_failed(self) -> None:
        if self._failure:
            raise TrainingError(self._failure)

    def close(self) -> None:
        """Let this rank finish its file even after an error, since the checkpoint may still be completed."""
        self._abandoned.set()
        if self._thread.is_alive():
            self._thread.join(self.trainer.config.parallel.timeout_seconds)

    def _prune(self) -> None:
        settings, best = self.trainer.config.checkpoint, mark_best(self.run, self.eval_settings)
        kept = {best, *steps_to_keep(self.run), *settings.keep_steps}
        prune_checkpoints(self.run, settings.keep, settings.keep_every, kept)

    def _copy_to_host(self, piece: writer.Piece) -> writer.Piece:
        if piece.key not in self._host_copies or piece.values.dim() == 0:  # An int may have become a float.
            self._host_copies[piece.key] = torch.empty_like(piece.values, device="cpu")
        return piece._replace(values=self._host_copies[piece.key].copy_(piece.values))

    def _write(self, pieces: list[writer.Piece], state: RunState, score: Score | None, pause: float) -> None:
        folder = checkpoint_folder(self.run, state.progress.step)
        try:
            writer.write_pieces(folder, self.cluster.rank, pieces)
            if not self.cluster.is_main:
                return
            while not writer.all_written(folder, self.cluster.ranks):
                if self._abandoned.wait(POLL_SECONDS):
                    return
            if score:
                write_score(folder.with_suffix(UNFINISHED_SUFFIX), score)
            writer.commit(folder, self.cluster.ranks, state)
            seconds = time.monotonic() - self.saved_at
            logger.info("Saved %s in %.1f s; training paused for %.2f s", folder, seconds, pause)
            self._prune()
        except Exception as error:  # Any error must be passed on to the training thread.
            self._failure = (
                f"Saving step {state.progress.step} failed. {error}\n"
                "The newest whole checkpoint is intact. Repeat the command to resume from it."
            )
