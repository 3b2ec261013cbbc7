"""Ctrl-C cancels what runs in the foreground, and leaves alone what runs in a cluster."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.cli.output import echo_stderr


@contextmanager
def cancelling_on_interrupt(
    folder: Path, cancel: Callable[..., object], in_foreground: bool
) -> Iterator[None]:
    """Cancels a foreground run on Ctrl-C. A second Ctrl-C calls `cancel(now=True)`, without a last checkpoint."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up is to be ignored.
        if in_foreground and (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except (KeyboardInterrupt, BrokenPipeError):
        if in_foreground:
            try:
                with suppress(OSError):  # the terminal may be gone
                    echo_stderr("\nCancelling, after a last checkpoint. Press Ctrl-C again to do without.")
                cancel()
            except KeyboardInterrupt:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                cancel(now=True)
            echo_stderr(f"Cancelled {folder.name}.")
        raise
