"""`train.profile`: a torch profiler trace of a few steps on the first rank."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from moediff.engine.monitor.log import never_fatal
from moediff.files import replacing

logger = logging.getLogger(__name__)

SKIPPED_STEPS = 3  # The first steps compile kernels, and ZeRO-3 has yet to learn what to prefetch.
TRACED_STEPS = 3


class Profiler:
    """Traces the steps soon after `start`. Close it when the loop ends, which may be in mid-trace."""

    def __init__(self, run: Path, start: int, total_steps: int) -> None:
        self.first = 1 + max(start, min(start + SKIPPED_STEPS, total_steps - TRACED_STEPS))
        self.path = run / "profiles" / f"step-{self.first:08d}.json.gz"
        self.trace: profiler.profile | None = None

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        if number >= self.first + TRACED_STEPS:
            self.close()
        elif number == self.first and self.trace is None:
            with never_fatal("start the profiler"):
                self.trace = profiler.profile(record_shapes=True).__enter__()
        with profiler.record_function(f"step {number}"):
            yield

    def close(self) -> None:
        trace, self.trace = self.trace, None
        if trace is None:
            return
        with never_fatal("write the profile"), replacing(self.path) as draft:
            trace.stop()
            draft.parent.mkdir(exist_ok=True)
            trace.export_chrome_trace(str(draft))
            logger.info("Profile: %s", self.path)
