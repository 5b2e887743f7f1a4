"""The ways to ask a run to finish its step, save and exit."""

import signal
import time
from pathlib import Path
from typing import NamedTuple

from moediff.engine.saving.run_folder import Status
from moediff.signals import STOP_SIGNALS


class StopRequest(NamedTuple):
    cause: str
    status: Status

    @property
    def leaves_time(self) -> bool:
        """Whether there is time for more than a save. After other requests, the job is soon killed."""
        return self.status == "stopped" or self.cause == signal.SIGUSR1.name


class StopRequests:
    """The stop requests that have reached this rank.

    Inside the context, stop signals do not end the process.
    """

    def __init__(self, stop_file: Path | None, time_limit_minutes: float | None) -> None:
        self.stop_file = stop_file
        self.deadline = time.monotonic() + 60 * time_limit_minutes if time_limit_minutes else float("inf")
        self.received: list[signal.Signals] = []

    def __enter__(self) -> "StopRequests":
        self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def take(self) -> StopRequest | None:
        if self.stop_file is not None and self.stop_file.exists():
            self.stop_file.unlink(missing_ok=True)  # Otherwise it would stop the resumed run too.
            return StopRequest("the STOP file", "stopped")
        return self.urgent()

    def urgent(self) -> StopRequest | None:
        """A request after which the job may soon be killed. Unlike the STOP file, it is never used up."""
        if self.received:
            return StopRequest(self.received[0].name, "interrupted")
        if time.monotonic() >= self.deadline:
            return StopRequest("the time limit", "interrupted")
        return None

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in self.received:
            raise KeyboardInterrupt
        self.received.append(signal.Signals(number))
