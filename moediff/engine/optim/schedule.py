"""The learning rate, which is a function of the step alone."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch.optim.lr_scheduler import LRScheduler

from moediff.config.dotted import import_class, instantiate, is_dotted
from moediff.config.schema import RunConfig
from moediff.config.timetable import Timetable
from moediff.errors import UserError, summary, summary_with_place

COSINE_SHARE = 0.667  # PixArt's `cosine_to_constant` is flat after this fraction of the run.


class Schedule:
    def __init__(self, config: RunConfig, timetable: Timetable) -> None:
        self.settings = settings = config.optimizer
        self.timetable, factor = timetable, settings.batch_factor(config.train.global_batch_size)
        self.peak, self.floor, self.end = factor * settings.lr, factor * settings.min_lr, timetable.steps
        self.warmup_steps = settings.warmup_steps or timetable.steps_in(settings.warmup_epochs or 0)
        if settings.schedule == "cosine_to_constant":
            self.floor, self.end = settings.lr, int(COSINE_SHARE * timetable.steps)
        self._users = _users_schedule(config, self.peak, self.end) if is_dotted(settings.schedule) else None

    def __call__(self, step: int) -> float:
        """The rate of the update that follows `step` finished ones."""
        settings = self.settings
        if step < self.warmup_steps:
            if epochs := settings.warmup_epochs:
                done, length = self.timetable.epochs_after(step) + 1, epochs
            else:
                done, length = step + 1, self.warmup_steps
            return self.peak * (settings.warmup_start + (1 - settings.warmup_start) * done / length)
        if self._users:
            return self._users(step)
        if settings.schedule == "constant":
            return self.peak
        return self.floor + (self.peak - self.floor) * self._height(step)

    def _height(self, step: int) -> float:
        settings = self.settings
        if settings.schedule == "multistep":
            return settings.gamma ** sum(milestone <= step for milestone in settings.milestones)
        if step >= self.end:
            return 0
        done = (step - self.warmup_steps) // settings.decay_step * settings.decay_step
        length = self.end - self.warmup_steps
        if settings.schedule in ("linear", "polynomial"):
            return (1 - done / length) ** settings.power
        return (1 + math.cos(math.pi * (done * settings.cycles % length / length))) / 2


def _users_schedule(config: RunConfig, peak: float, steps: int) -> Callable[[int], float]:
    path, key = config.optimizer.schedule, "optimizer.schedule_arguments"
    found, arguments = import_class("optimizer.schedule", path), config.optimizer.schedule_arguments
    if issubclass(found, LRScheduler):
        replay = _ReplayedScheduler(lambda optimizer: instantiate(key, found, arguments, optimizer), peak)
        # Only a declared length is checked, because replaying a long run would delay every start.
        if (total := getattr(replay.scheduler, "total_steps", steps)) < steps:
            raise UserError(f"{path} ends after {total:,} steps, but the run has {steps:,}. Change {key}.")
        return partial(_checked_value, path, replay)
    factor = instantiate(key, found, arguments)
    if not callable(factor):
        raise UserError(f"{path} should be a torch LRScheduler, or have a method __call__(self, step).")
    _checked_value(path, factor, 0)
    return lambda step: peak * _checked_value(path, factor, step)


def _checked_value(path: str, schedule: Callable[[int], object], step: int) -> float:
    cure = "Fix it, or change optimizer.schedule, and repeat the command."
    try:
        value = schedule(step)
    except Exception as error:  # It is the user's code, and may fail in any way.
        raise UserError(f"{path} fails at step {step}. {summary_with_place(error)}.\n{cure}") from error
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise UserError(f"{path} gives {value!r} for step {step}, not a number of 0 or more.\n{cure}")
    return value


class _ReplayedScheduler:
    """A torch scheduler whose state is never saved. After a resume, it is stepped again from step 0."""

    def __init__(self, make: Callable[[torch.optim.Optimizer], LRScheduler], peak: float) -> None:
        # This optimizer has only a learning rate, so a scheduler that changes momentum raises an error.
        trial, self.optimizer = (torch.optim.Optimizer([torch.zeros(1)], {"lr": peak}) for _ in range(2))
        try:
            self._advance(make(trial))
        except TypeError as error:
            raise UserError(f"optimizer.schedule must depend on the step alone. {summary(error)}.") from error
        self.scheduler = make(self.optimizer)

    def __call__(self, step: int) -> float:
        while self.scheduler.last_epoch < step:
            self._advance(self.scheduler)
        return float(self.optimizer.param_groups[0]["lr"])

    @staticmethod
    def _advance(scheduler: LRScheduler) -> None:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Its optimizer never steps.
            scheduler.step()
