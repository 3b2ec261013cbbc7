"""One run of `run.sh` on this node."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from launcher.agent import contract, process_tree
from launcher.agent.failure import explain
from launcher.agent.group import Message
from launcher.agent.node_log import NodeLog

_PATIENCE_SECONDS = 3


class Attempt:
    def __init__(self, stage_dir: Path, number: int, port: int, log: NodeLog) -> None:
        self._log = log
        self._signs = Path(tempfile.mkdtemp(prefix="launcher-attempt-"))
        signs = (contract.STOP_FILE, contract.PAUSED_FILE, contract.HEARTBEAT_FILE)
        environment = {
            "PYTHONUNBUFFERED": "1",
            **os.environ,
            **{name: str(self._signs / name) for name in signs},
            contract.ATTEMPT: str(number),
            # A new port for each attempt keeps the processes of an old one out.
            "MASTER_PORT": str(port),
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
        """Whether the program has shown that it knows the agent's files."""
        return (self._signs / contract.HEARTBEAT_FILE).exists()

    def ask_to_stop(self) -> None:
        (self._signs / contract.STOP_FILE).touch()

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def end(self) -> Message:
        """Leave no process behind, and say how it went."""
        own_status = self.exit_status
        process_tree.end_descendants(_PATIENCE_SECONDS)
        self._process.wait()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        self._copier.join(_PATIENCE_SECONDS)
        paused = (self._signs / contract.PAUSED_FILE).exists()
        shutil.rmtree(self._signs, ignore_errors=True)
        failure = asdict(explain(self._log.take_recent(), own_status)) if own_status else None
        return {"exit_status": own_status, "paused": paused, "failure": failure}
