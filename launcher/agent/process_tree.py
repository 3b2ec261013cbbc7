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
    """Keeps a process whose parent dies among our descendants, on Linux."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _ps(*arguments: str) -> str:
    return subprocess.run(["ps", *arguments], capture_output=True, text=True, check=False).stdout


def command_line(pid: int) -> str:
    """Returns a process's command line, which is empty once it has ended."""
    if sys.platform != "linux":
        return _ps("-ww", "-o", "command=", "-p", str(pid))
    return _read_proc(pid, "cmdline").replace("\0", " ")


def _parents() -> dict[int, int]:
    """Returns the parent of every living process."""
    if sys.platform == "linux":
        pids = filter(str.isdigit, os.listdir("/proc"))
        rows = [[pid, *_stat_fields(int(pid))] for pid in pids]
    else:
        listed = _ps("-axo", "pid=,stat=,ppid=,comm=").splitlines()
        rows = [row.split() for row in listed if not row.endswith("ps")]
    return {int(row[0]): int(row[2]) for row in rows if len(row) > 2 and not row[1].startswith("Z")}


def parents_below(pid: int) -> dict[int, int]:
    """Returns each descendant's parent, the nearest first."""
    parents, found = _parents(), [pid]
    for parent in found:
        found += [child for child, its_parent in parents.items() if its_parent == parent]
    return {child: parents[child] for child in found[1:]}


def descendants(pid: int) -> list[int]:
    return list(parents_below(pid))


def _read_proc(pid: int, name: str) -> str:
    """Reads a file of /proc. It is empty for an ended process, for another user's secrets, and without /proc."""
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def _stat_fields(pid: int) -> list[str]:
    return _read_proc(pid, "stat").rpartition(")")[2].split()


def catches(pid: int, number: int) -> bool:
    mask = _read_proc(pid, "status").partition("\nSigCgt:")[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def activity(pid: int) -> tuple[str, float]:
    """Returns the state's letter, as in `ps`, and the CPU seconds used. What cannot be seen counts as running."""
    fields = _stat_fields(pid)
    return (fields[0], sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")) if fields else ("R", 0.0)


def variable(pid: int, name: str) -> str:
    """Returns an environment variable as it was when the process started."""
    return f"\0{_read_proc(pid, 'environ')}".partition(f"\0{name}=")[2].partition("\0")[0]


def with_variable(name: str) -> dict[int, str]:
    """Returns the variable's value in each process that has it."""
    return {pid: value for pid in _parents() if (value := variable(pid, name))}


def shell_status(returncode: int) -> int:
    """Returns a process's exit status as a shell gives it: 128 plus the signal's number if one killed it."""
    return returncode if returncode >= 0 else 128 - returncode


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end_descendants(timeout: float) -> None:
    """Sends SIGTERM now, and SIGKILL to what still lives after `timeout` seconds."""
    alive = descendants(os.getpid())
    send(alive, signal.SIGTERM)
    send(alive, signal.SIGCONT)
    deadline = time.monotonic() + timeout
    # A process stuck in a driver outlives even SIGKILL; do not wait for it for ever.
    while alive and time.monotonic() < deadline + 30:
        time.sleep(0.02)
        alive = descendants(os.getpid())
        if time.monotonic() > deadline:
            send(alive, signal.SIGKILL)
