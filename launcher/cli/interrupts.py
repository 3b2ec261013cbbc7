"""Ctrl-C cancels what runs in the foreground, and leaves alone what runs in a cluster."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.cli.output import complain


@contextmanager
def cancelling_on_interrupt(
    folder: Path, cancel: Callable[[], object], in_foreground: bool
) -> Iterator[None]:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up is to be ignored.
        if in_foreground and (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except (KeyboardInterrupt, BrokenPipeError):
        if in_foreground:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            cancel()
            complain(f"\nCancelled {folder.name}.")
        raise
