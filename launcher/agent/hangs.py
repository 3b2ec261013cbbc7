"""Tells whether this node's program makes progress, and gets the stacks of one that does not into the log."""

from __future__ import annotations

import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from launcher.agent import process_tree
from launcher.agent.group import Message
from launcher.agent.node_log import NodeLog

DEFAULT_SECONDS = 1200
"""This is less than PyTorch's default for a collective call, which would end the ranks and show no stack."""
_IDLE_SHARE_OF_A_CORE = 0.02
_LONGEST_PAUSE = 10
"""A longer pause between two polls means that the agent was suspended too."""
_MOST_STACKS = 24
_STACK_SECONDS = 3


def _stamp(path: Path | None) -> tuple[int, int] | None:
    with suppress(OSError):
        if path:
            facts = path.stat()
            return facts.st_mtime_ns, facts.st_size
    return None


class ProgressMonitor:
    """Measures how long the program has made no progress.

    With heartbeats, only they and new metrics are progress. Without, a stopped process is a hang; and if the user
    has set the timeout, so is a program that prints nothing and uses no CPU.
    """

    def __init__(self, timeout: int | None, heartbeat: Path, metrics: Path | None, log: NodeLog) -> None:
        self.timeout, self._is_strict = timeout or DEFAULT_SECONDS, timeout is not None
        self._heartbeat, self._metrics, self._log = heartbeat, metrics, log
        self._signs = self._read_signs()
        self._polled = self._examined = time.monotonic()
        self._silence, self._cpu, self._printed = 0.0, 0.0, log.written
        self._is_stopped = self.is_working = False
        """`is_working` says whether there has been a heartbeat or a line of metrics."""

    def _read_signs(self) -> tuple[object, object]:
        return _stamp(self._heartbeat), _stamp(self._metrics)

    def report(self) -> Message:
        now, signs = time.monotonic(), self._read_signs()
        self._silence += min(now - self._polled, _LONGEST_PAUSE)
        self._polled, beats = now, signs[0] is not None
        if signs != self._signs:
            self._signs, self._silence, self.is_working = signs, 0.0, True
        elif not beats and now - self._examined >= self.timeout / 10:
            self._examine(now)
        return {
            "silence": self._silence,
            "beats": beats,
            "stopped": self._is_stopped,
            "working": self.is_working,
        }

    def _examine(self, now: float) -> None:
        states = [process_tree.activity(pid) for pid in process_tree.descendants(os.getpid())]
        cpu = sum(seconds for _, seconds in states)
        busy = abs(cpu - self._cpu) > _IDLE_SHARE_OF_A_CORE * (now - self._examined)
        lives = busy or self._log.written != self._printed or any(state in "RD" for state, _ in states)
        self._is_stopped = any(state == "T" for state, _ in states)
        if not self._is_stopped and (lives or not self._is_strict):
            self._silence = 0.0
        self._examined, self._cpu, self._printed = now, cpu, self._log.written


def has_hung(reports: list[Message], timeout: int) -> bool:
    """Returns whether no node that could tell has progress. Ranks wait for each other, and only one may beat."""
    telling = [r for r in reports if r["beats"]] or [r for r in reports if r["stopped"]]
    silent = [report["silence"] >= timeout for report in telling or reports]
    return bool(silent) and all(silent)


def dump_stacks(log: NodeLog) -> None:
    """Logs each process's stack while the others are frozen, so that each shows where it hung. Then kills them."""
    everyone = process_tree.descendants(os.getpid())
    stopped = {pid for pid in everyone if process_tree.activity(pid)[0] == "T"}
    process_tree.send(everyone, signal.SIGSTOP)
    # Under PYTHONFAULTHANDLER, SIGABRT prints the stacks. Our workloads answer SIGUSR2, and survive it.
    able = [pid for pid in everyone if process_tree.catches(pid, signal.SIGABRT)]
    ranks = {pid: process_tree.variable(pid, "RANK") for pid in able}
    for pid in ([pid for pid in able if ranks[pid]] or able)[:_MOST_STACKS]:
        who = f"rank {ranks[pid]}, process {pid}" if ranks[pid] else f"process {pid}"
        log.say(f"the stack of {who}{', which was stopped' if pid in stopped else ''}:")
        if sys.platform == "linux":
            with suppress(OSError):
                resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
        before, is_ours = log.written, "launcher.workloads." in process_tree.command_line(pid)
        is_ours = is_ours and process_tree.catches(pid, signal.SIGUSR2)
        process_tree.send([pid], signal.SIGUSR2 if is_ours else signal.SIGABRT)
        process_tree.send([pid], signal.SIGCONT)
        deadline, seen = time.monotonic() + _STACK_SECONDS, before
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if log.written == seen != before:
                break
            seen = log.written
        process_tree.send([pid], signal.SIGSTOP)
    process_tree.send(everyone, signal.SIGKILL)
