"""A run's length and intervals in steps, whether the config gives them in steps or in epochs."""

import math
from fractions import Fraction

from moediff.config.schema import RunConfig


class Timetable:
    """A batch may run on into the next epoch, so an epoch need not be a whole number of steps."""

    def __init__(self, config: RunConfig, examples: int) -> None:
        train = config.train
        self.reuse = train.batch_reuse
        self.steps_per_epoch = Fraction(examples * self.reuse, train.global_batch_size)
        self.steps = train.steps or self.steps_in(Fraction(str(train.epochs)))

    def steps_in(self, epochs: Fraction | int) -> int:
        return math.ceil(epochs * self.steps_per_epoch / self.reuse) * self.reuse

    def epochs_after(self, step: int) -> int:
        """The whole epochs that `step` updates complete."""
        return (step - step % self.reuse) // self.steps_per_epoch

    def is_due(self, step: int, every: int | None, every_epochs: int | None = None) -> bool:
        """Whether an interval ends with update number `step`. The last step ends all of them.

        Nothing is due while a batch is being reused, because what a recipe keeps in it cannot be saved.
        """
        intervals = [every, every_epochs and every_epochs * self.steps_per_epoch]
        return any(
            step == self.steps or (step % self.reuse == 0 and step // length > (step - self.reuse) // length)
            for length in intervals
            if length
        )
