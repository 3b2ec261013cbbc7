"""Runs one node of a job's own Ray cluster. The first is the head, and runs the program once all have joined.

python -m launcher.agent.ray_node PROCESSES GPUS (SCRIPT | -m MODULE) [ARGUMENT ...]
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from launcher.agent import contract, process_tree, records
from launcher.agent.group import Group, GroupError, Message
from launcher.agent.network import free_port

_JOIN_SECONDS = 1800
"""`pre_script` may take far longer on one node than on another."""
_START_SECONDS = 300
_TICK_SECONDS = 0.2
_FEWEST_CPUS = 8
"""Ray's CPUs are only tickets. With too few, an actor waits for ever and says nothing."""
_LONGEST_TEMP_FOLDER = 20
"""Ray's sockets lie deep inside it, and a socket's path has at most 107 bytes."""
_FIRST_WITH_TOKENS = (2, 52)


class RayError(Exception):
    pass


class RayNode:
    def __init__(self, folder: Path, processes: int, gpus: int) -> None:
        self._folder = folder
        self._group = Group(int(os.environ["NODE_RANK"]), int(os.environ["NNODES"]))
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._resources = [f"--num-cpus={max(cores, processes, _FEWEST_CPUS)}", f"--num-gpus={gpus}"]
        self._ray: subprocess.Popen[bytes] | None = None
        self._last_beat: int | None = None

    def run(self, program: list[str]) -> int:
        group, host = self._group, os.environ["MASTER_ADDR"]
        port, name = int(os.environ["MASTER_PORT"]), os.environ["RAY_NAMESPACE"]
        group.form(host, port, name, lambda: os.environ["RAY_AUTH_TOKEN"], _JOIN_SECONDS)
        # On the first node its own name may mean loopback, so the last node says where it finds it.
        seen_at = group.decide({"ip": _resolve(host)}, lambda reports: reports[-1], None)["ip"]
        head = self._start_head(seen_at) if group.leads else ""
        head = group.decide({"address": head}, lambda reports: reports[0], None)["address"]
        if not group.leads:
            self._start(f"--address={head}")
        group.decide({}, lambda _: {}, None)
        if not group.leads:
            self._watch(None)
            return 0  # how the program ended is the head's to report
        print(
            f"[launcher] Ray is up on {group.size} node{'s' if group.size > 1 else ''}, at {head}", flush=True
        )
        status = self._watch(
            subprocess.Popen([sys.executable, *program], env={**os.environ, "RAY_ADDRESS": head})
        )
        return process_tree.shell_status(status)

    def _start_head(self, ip: str) -> str:
        extras_off = ["--include-dashboard=false", "--no-monitor"]
        ports = [f"--port={free_port()}", f"--ray-client-server-port={free_port()}"]
        return self._start("--head", f"--node-ip-address={ip}", *ports, *extras_off)

    def _start(self, *role: str) -> str:
        """Starts Ray, and returns the head's address once this node has joined."""
        # Port 0 means any free one. Ray's fixed defaults would clash with another run on this node.
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        start = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "start",
            "--block",
            f"--temp-dir={self._folder}",
        ]
        with (self._folder / "start.log").open("wb") as log:
            self._ray = subprocess.Popen([*start, *role, *ports, *self._resources], stdout=log, stderr=log)
        deadline, note = time.monotonic() + _START_SECONDS, self._folder / "ray_current_cluster"
        while not (note.exists() and note.read_text()):
            if self._ray.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start")
            time.sleep(0.05)
        return note.read_text().strip()

    def _watch(self, program: subprocess.Popen[bytes] | None) -> int:
        """Watches Ray until the program has ended, and returns the program's exit status."""
        assert self._ray is not None
        while True:
            if self._ray.poll() is not None:
                raise self._failure("has died")
            report = {"status": program and program.poll(), "beat": self._heartbeat() != self._last_beat}
            decision = self._group.decide(report, _judge_tick, None)
            if decision["status"] is not None:
                return int(decision["status"])
            if decision["beat"]:
                # Progress anywhere counts everywhere: a node that holds no busy actor has not hung.
                Path(os.environ[contract.HEARTBEAT_FILE]).touch()
                self._last_beat = self._heartbeat()
            time.sleep(_TICK_SECONDS)

    def _heartbeat(self) -> int | None:
        file = os.environ.get(contract.HEARTBEAT_FILE, "")
        return os.stat(file).st_mtime_ns if os.path.exists(file) else None

    def _failure(self, what: str) -> RayError:
        print(*records.last_lines(self._folder / "start.log")[-40:], sep="\n", flush=True)
        return RayError(f"Ray {what} on {socket.gethostname()}; its last words are above")


def _judge_tick(reports: list[Message]) -> Message:
    return {"status": reports[0]["status"], "beat": any(report["beat"] for report in reports)}


def _resolve(host: str) -> str:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _set_environment(folder: str) -> None:
    """Sets the variables that Ray's processes, and so the actors, inherit."""
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
        os.environ.pop(name, None)
    stage = Path(os.environ[contract.STAGE_DIR])
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=os.environ.get(contract.ATTEMPT_TOKEN) or secrets.token_hex(32),
        RAY_NAMESPACE=f"{stage.parent.name}.{stage.name}",
        RAY_TMPDIR=folder,
    )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Or Ray starts an idle Python for each logical CPU.
    for name in ("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver"):
        os.environ.setdefault(name, "0")
    if os.environ["NNODES"] == "1":
        # Whatever its name says, this is the switch that keeps Ray on loopback.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def warn_if_open() -> None:
    """Another trainer's image may have a Ray that ignores our token."""
    with suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version("ray")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_WITH_TOKENS:
            records.warn(
                f"Ray {version} checks no token, so whoever can reach these nodes can run code in this job. "
                "Use an image with Ray 2.52 or newer."
            )


def main() -> None:
    processes, gpus, *program = sys.argv[1:]
    if not importlib.util.find_spec("ray"):
        sys.exit(f"error: this stage needs Ray, which {sys.executable} lacks. Run: pip install ray")
    if os.environ["NODE_RANK"] == "0":
        warn_if_open()
    process_tree.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray-", dir=parent) as folder:
        _set_environment(folder)
        try:
            sys.exit(RayNode(Path(folder), int(processes), int(gpus)).run(program))
        except RayError as error:
            sys.exit(f"error: {error}")
        except GroupError as error:
            sys.exit(f"error: a remote process exited, and Ray with it: {error}")
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            # Not `ray stop`, which would end every Ray on the machine.
            process_tree.end_descendants(timeout=0)


if __name__ == "__main__":
    main()
