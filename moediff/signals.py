"""The signals that ask a run to save and exit."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def ignore_stop_signals(*_: object) -> None:
    """Called in data loader workers. Launchers signal them too, but their rank needs them until it stops."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
