"""Dynamic loss scaling for fp16, the same at every ZeRO stage."""

from dataclasses import dataclass

GROWTH_INTERVAL = 2000


@dataclass
class LossScale:
    """Halves after a step that overflowed, and doubles after `GROWTH_INTERVAL` that did not."""

    value: float = 2.0**16
    good_steps: float = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value = max(self.value / 2, 1.0)
        elif self.good_steps == GROWTH_INTERVAL:
            self.value, self.good_steps = self.value * 2, 0
