"""Starts each stage's agents when the graph and the devices allow it. `submit.sh` becomes this process.

Its arguments are the path of `submit.sh`, the dependency, and for each stage the four words of a `Stage`.
"""

from __future__ import annotations

import errno
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher.agent import contract, graph
from launcher.bootstrap.local import turns
from launcher.bootstrap.local.devices import Devices

_EXIT_STOPPED = 130
_FIRST_PORT, _PORTS = 20000, 10000
"""These lie below the ports that the system hands out by itself."""
_PORT_STRIDE = 1009
"""This keeps a run's stages off the ports of the runs whose process ids follow its own."""


@dataclass
class Stage:
    name: str
    nodes: int
    devices: str
    """This is a number of GPUs, or `all` for every accelerator."""
    waits_for: list[str]

    variables: Mapping[str, str] = field(default_factory=dict)
    port: int = 0
    agents: set[int] = field(default_factory=set)
    has_failed: bool = False


class Runner:
    def __init__(self, run_dir: Path, dependency: str, stages: Sequence[Stage]) -> None:
        self._run_dir, self._dependency = run_dir, dependency
        self._stages = {stage.name: stage for stage in stages}
        self._edges = {stage.name: stage.waits_for for stage in stages}
        self._devices = Devices()
        self._running: dict[str, Stage] = {}
        self._succeeded: dict[str, bool] = {}
        self._is_stopping = False

    def run(self) -> int:
        """Returns the run's exit status, once no stage runs and no other can start."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)
        while True:
            if not self._is_stopping:
                self._start_ready_stages()
            if not self._running:
                return _EXIT_STOPPED if self._is_stopping else int(not all(self._succeeded.values()))
            self._wait_for_an_agent()

    def _stop(self, *_: object) -> None:
        """Passes the first signal on. Each agent ends its own processes."""
        if not self._is_stopping:
            self._is_stopping = True
            for stage in self._running.values():
                _terminate(stage.agents)

    def _start_ready_stages(self) -> None:
        due = graph.next_turns(self._edges, self._running, self._succeeded, self._dependency)
        for stage in (self._stages[name] for name in due.ready):
            if (variables := self._devices.take(stage.name, stage.devices)) is not None:
                stage.variables, self._running[stage.name] = variables, stage
                self._start_agents(stage)
        if self._running:
            held_up = [name for name in due.ready if name not in self._running]
            turns.write(self._run_dir, turns.Noted([*self._succeeded, *due.skipped], held_up))

    def _start_agents(self, stage: Stage) -> None:
        """Starts an agent for each of the stage's nodes."""
        with suppress(OSError):
            self._go_on_file(stage).unlink()
        stage.port, stage.has_failed = self._free_port(stage), False
        environment = {
            **os.environ,
            **stage.variables,
            "NNODES": str(stage.nodes),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(stage.port),
            contract.ENFORCE_TIME_LIMIT: "1",
            contract.GO_ON_FILE: str(self._go_on_file(stage)),
        }
        command = [sys.executable, contract.RUNTIME_FILE, str(self._run_dir / stage.name)]
        for rank in range(stage.nodes):
            agent = os.posix_spawn(sys.executable, command, {**environment, "NODE_RANK": str(rank)})
            stage.agents.add(agent)
            if self._is_stopping:  # the signal came while it was being started
                _terminate({agent})

    def _wait_for_an_agent(self) -> None:
        pid, status = os.wait()
        for stage in [stage for stage in self._running.values() if pid in stage.agents]:
            stage.agents.remove(pid)
            stage.has_failed |= status != 0
            if stage.agents:
                continue
            if not self._is_stopping and self._has_work_left(stage):
                self._start_agents(stage)
            else:
                del self._running[stage.name]
                self._devices.give_back(stage.name)
                self._succeeded[stage.name] = not stage.has_failed

    def _go_on_file(self, stage: Stage) -> Path:
        return self._run_dir / stage.name / ".go-on"

    def _has_work_left(self, stage: Stage) -> bool:
        """Returns whether all its agents are to start again, as after one of them was killed."""
        try:
            return self._go_on_file(stage).read_bytes().strip() == b"always"
        except OSError:
            return False

    def _free_port(self, stage: Stage) -> int:
        """Returns a port that nothing has bound, and that no running stage is yet to bind."""
        taken = {other.port for other in self._running.values() if other is not stage}
        port = _FIRST_PORT + (os.getpid() + _PORT_STRIDE * list(self._stages).index(stage.name)) % _PORTS
        while port in taken or _is_bound(port):
            port += 1
        return port


def _is_bound(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def _terminate(agents: set[int]) -> None:
    for pid in agents:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


def main() -> None:
    script, dependency, *words = sys.argv[1:]
    rows = (words[start : start + 4] for start in range(0, len(words), 4))
    stages = [Stage(name, int(nodes), devices, awaited.split()) for name, nodes, devices, awaited in rows]
    sys.exit(Runner(Path(script).parent, dependency, stages).run())
