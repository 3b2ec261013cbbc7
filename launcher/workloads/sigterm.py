"""Lets a workload save its work where the scheduler's SIGTERM reaches every process, and not only the agent."""

import os
import signal
import threading
import time

from launcher.agent import contract

_WAIT_SECONDS = 1.5


def defer_sigterm() -> None:
    """Lets SIGTERM end this process as usual, unless the agent has had it too and so asks for a stop."""
    stop_file = os.environ.get(contract.STOP_FILE)
    if not stop_file or not os.environ.get(contract.NOTICES_FILE):
        return
    # A Python handler would not run while a rank waits for a dead peer, which is when torchrun sends it.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.set_wakeup_fd(writer)
    os.register_at_fork(after_in_child=_restore_default)
    threading.Thread(target=_watch, args=(reader, stop_file), daemon=True).start()


def _restore_default() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _watch(reader: int, stop_file: str) -> None:
    while signal.SIGTERM not in os.read(reader, 64):
        pass
    deadline = time.monotonic() + _WAIT_SECONDS
    while not os.path.exists(stop_file):
        if time.monotonic() > deadline:
            os._exit(128 + signal.SIGTERM)
        time.sleep(0.02)
