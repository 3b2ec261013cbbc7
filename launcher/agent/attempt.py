"""Runs `run.sh` once on this node."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from launcher.agent import contract, process_tree, scratch
from launcher.agent.failure import error_in, explain
from launcher.agent.group import Message
from launcher.agent.node_log import NodeLog

_KILL_AFTER_SECONDS = 3
_SIGNAL_PAUSE_SECONDS = 0.5
_MOST_BEATS, _FEWEST_SECONDS = 5, 3
"""A program that exceeds both of these after the stop file has appeared is not about to stop."""
_CLOSING = re.compile(r"Sending process (\d+) closing signal")
_MARK = "LAUNCHER_ATTEMPT_MARK"
"""Every process of an attempt has this variable, so that it can be found after its agent has died."""


def end_survivors(stage_dir: Path, last_attempt: int) -> None:
    """Kills what is left on this machine of the attempts up to that one, which would hold GPUs and write files."""
    for pid, mark in process_tree.with_variable(_MARK).items():
        number, _, folder = mark.partition(":")
        if folder == str(stage_dir) and int(number) <= last_attempt:
            process_tree.send([pid], signal.SIGKILL)


class Attempt:
    def __init__(self, stage_dir: Path, number: int, variables: Mapping[str, str], log: NodeLog) -> None:
        self._log = log
        self._signs = Path(tempfile.mkdtemp(prefix="launcher-attempt-"))
        self._signalled: set[int] = set()
        self._next_signal = 0.0
        self._closing: dict[int, float] = {}
        self._asked_at: float | None = None
        self._beats: set[int] = set()
        self.heartbeat_file = self._signs / contract.HEARTBEAT_FILE
        signs = (contract.STOP_FILE, contract.PAUSED_FILE, contract.HEARTBEAT_FILE, contract.HEEDS_STOP_FILE)
        grace = os.environ.get(contract.GRACE_SECONDS)
        environment = {
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            # If SIGTERM reaches torchrun too, it must not kill ranks that are saving.
            **({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(int(float(grace)))} if grace else {}),
            **os.environ,
            **{name: str(self._signs / name) for name in signs},
            **variables,
            contract.ATTEMPT: str(number),
            _MARK: f"{number}:{stage_dir}",
        }
        log.take_recent()
        self._process = subprocess.Popen(
            ["bash", str(stage_dir / "run.sh")],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self._process.stdout is not None
        self._copier = threading.Thread(
            target=log.copy_from, args=[self._process.stdout.fileno()], daemon=True
        )
        self._copier.start()

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    @property
    def cooperates(self) -> bool:
        """Returns whether the program has shown that it heeds a warning."""
        return self.heartbeat_file.exists() or bool(self._signalled or self._listeners())

    def response(self) -> str:
        """Returns how the program takes `ask_to_stop`: it `heeds` or `ignores` it, or has `gone on` with its
        heartbeats."""
        if self.exit_status is not None:
            return "ignores"
        if self._signalled or (self._signs / contract.PAUSED_FILE).exists():
            return "heeds"
        with suppress(OSError):
            return "ignores" if (self._signs / contract.HEEDS_STOP_FILE).read_bytes()[:1] == b"0" else "heeds"
        try:
            self._beats.add(self.heartbeat_file.stat().st_mtime_ns)
        except OSError:
            return "ignores"
        has_had_time = self._asked_at is not None and time.monotonic() > self._asked_at + _FEWEST_SECONDS
        return "gone on" if has_had_time and len(self._beats) > _MOST_BEATS else "heeds"

    def _listeners(self) -> list[int]:
        """Returns the processes that have set a handler for SIGUSR1, less their forks, such as data workers."""
        parents = process_tree.parents_below(self._process.pid)
        # A shell with a trap for EXIT catches every fatal signal, only to die of it.
        able = {
            pid: process_tree.command_line(pid)
            for pid in parents
            if process_tree.catches(pid, signal.SIGUSR1) and not process_tree.catches(pid, signal.SIGVTALRM)
        }
        return [pid for pid, command in able.items() if able.get(parents[pid]) != command]

    def create_stop_file(self) -> None:
        with suppress(OSError):
            (self._signs / contract.STOP_FILE).touch()

    def ask_to_stop(self) -> None:
        """Asks the program to checkpoint. Call it repeatedly: a starting process gets its signal once it listens."""
        self.create_stop_file()
        self._asked_at = self._asked_at or time.monotonic()
        if time.monotonic() >= self._next_signal:
            listeners = set(self._listeners()) - self._signalled
            process_tree.send(listeners, signal.SIGUSR1)
            self._signalled |= listeners
            self._next_signal = time.monotonic() + _SIGNAL_PAUSE_SECONDS

    def kill_stuck_ranks(self) -> None:
        """Kills ranks that ignore torchrun's SIGTERM after another rank's death, or it would wait 30 seconds each."""
        for found in filter(None, map(_CLOSING.search, self._log.last_lines(100))):
            self._closing.setdefault(int(found[1]), time.monotonic() + _KILL_AFTER_SECONDS)
        if late := {pid for pid, deadline in self._closing.items() if time.monotonic() > deadline}:
            process_tree.send(late.intersection(process_tree.descendants(os.getpid())), signal.SIGKILL)
            self._closing.update(dict.fromkeys(late, float("inf")))

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def end(self) -> Message:
        """Ends every process of the attempt, and returns how it went."""
        own_status = self.exit_status
        process_tree.end_descendants(_KILL_AFTER_SECONDS)
        self._process.wait()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        self._copier.join(_KILL_AFTER_SECONDS)
        paused = (self._signs / contract.PAUSED_FILE).exists()
        scratch.remove_folders(self._signs)
        shutil.rmtree(self._signs, ignore_errors=True)
        output = self._log.take_recent()
        failure = asdict(explain(output, own_status)) if own_status else None
        last_error = error_in(output) if own_status is None else None
        return {
            "exit_status": own_status,
            "paused": paused,
            "signalled": bool(self._signalled),
            "failure": failure,
            "last_error": asdict(last_error) if last_error else None,
        }
