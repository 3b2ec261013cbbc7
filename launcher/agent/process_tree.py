"""Finds and ends all that a process started. torchrun puts its workers in sessions of their own."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, a process whose parent dies stays our descendant."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _ps(*arguments: str) -> str:
    return subprocess.run(["ps", *arguments], capture_output=True, text=True, check=False).stdout


def command_line(pid: int) -> str:
    """Empty for a process that has ended."""
    if sys.platform != "linux":
        return _ps("-ww", "-o", "command=", "-p", str(pid))
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
    except OSError:
        return ""


def _parents() -> dict[int, int]:
    """Of every living process."""
    rows = []
    if sys.platform != "linux":
        rows = [
            row.split()
            for row in _ps("-axo", "pid=,stat=,ppid=,comm=").splitlines()
            if not row.endswith("ps")
        ]
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError):
            rows.append(
                [pid, *Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()]
            )
    return {int(row[0]): int(row[2]) for row in rows if len(row) > 2 and not row[1].startswith("Z")}


def descendants(pid: int) -> list[int]:
    parents, found = _parents(), [pid]
    for parent in found:
        found += [child for child, its_parent in parents.items() if its_parent == parent]
    return found[1:]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end_descendants(patience: float) -> None:
    """SIGTERM now, and SIGKILL for what still lives after `patience` seconds."""
    alive = descendants(os.getpid())
    send(alive, signal.SIGTERM)
    send(alive, signal.SIGCONT)
    deadline = time.monotonic() + patience
    # A process stuck in a driver outlives even SIGKILL; do not wait for it for ever.
    while alive and time.monotonic() < deadline + 30:
        time.sleep(0.02)
        alive = descendants(os.getpid())
        if time.monotonic() > deadline:
            send(alive, signal.SIGKILL)
