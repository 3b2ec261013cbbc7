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


def parents_below(pid: int) -> dict[int, int]:
    """Each descendant's parent, the nearest first."""
    parents, found = _parents(), [pid]
    for parent in found:
        found += [child for child, its_parent in parents.items() if its_parent == parent]
    return {child: parents[child] for child in found[1:]}


def descendants(pid: int) -> list[int]:
    return list(parents_below(pid))


def _about(pid: int, name: str) -> str:
    """Empty for a process that has ended, for another user's secrets, and on a system without /proc."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def catches(pid: int, number: int) -> bool:
    mask = _about(pid, "status").partition("\nSigCgt:")[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def activity(pid: int) -> tuple[str, float]:
    """The state's letter, as `ps` shows it, and the CPU seconds used. What cannot be seen counts as running."""
    fields = _about(pid, "stat").rpartition(")")[2].split()
    return (fields[0], sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")) if fields else ("R", 0.0)


def variable(pid: int, name: str) -> str:
    """As it was when the process started."""
    return f"\0{_about(pid, 'environ')}".partition(f"\0{name}=")[2].partition("\0")[0]


def with_variable(name: str) -> dict[int, str]:
    """Its value in each process that has one."""
    return {pid: value for pid in _parents() if (value := variable(pid, name))}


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
