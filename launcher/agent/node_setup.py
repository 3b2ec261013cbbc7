"""Runs a stage's `node_setup` on this node, and says in the log how that went."""

from __future__ import annotations

import os
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from launcher.agent.failure import explain
from launcher.agent.node_log import NodeLog
from launcher.agent.preparation import PreparationError
from launcher.agent.spec import JobSpec

STEPS_FILE = "node_setup.json"
"""This file holds {"format": 1, "steps": [{"name", "step", "arguments"}]}."""
CURRENT_STEP_FILE = "LAUNCHER_SETUP_STEP_FILE"
VERDICT = r"\[launcher\] node set-up on (?P<host>\S+) (?P<outcome>succeeded|failed)(?:: (?P<reason>.*))?"
"""This pattern matches the line that ends node set-up in the log."""


def set_up_node(spec: JobSpec, stage_dir: Path, log: NodeLog) -> None:
    if not (stage_dir / STEPS_FILE).exists():
        return
    log.take_recent()
    with tempfile.NamedTemporaryFile("r", prefix="launcher-step-") as current:
        process = subprocess.Popen(
            ["bash", str(stage_dir / "run.sh"), "--node-setup"],
            env={"PYTHONUNBUFFERED": "1", **os.environ, CURRENT_STEP_FILE: current.name},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        # A step may leave a process in the background, which keeps the pipe open.
        assert process.stdout is not None
        copier = threading.Thread(target=log.copy_from, args=[os.dup(process.stdout.fileno())], daemon=True)
        copier.start()
        status = process.wait()
        copier.join(3)
        step = current.read() or "pre_script"
    subject = f"node set-up on {socket.gethostname()}"
    if not status:
        log.say(f"{subject} succeeded")
        return
    failure = explain(log.take_recent(), status)
    problem = f"{subject} failed: {step}: {failure.reason}"
    last = "".join(failure.lines[-1:])
    if last and failure.reason not in last and not last.startswith("[launcher]"):
        problem += f", after printing: {last}"
    log.say(problem)
    raise PreparationError(problem)
