"""Starts a program for training.py or first_step.py, gives it one step at a time, and times it."""

import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
}
# Our training process is not a script of the benchmark's, so the probe gets into all of them in this way.
_SITE = """import os
if "LOCAL_RANK" in os.environ or {is_direct}:
    import step_probe
    step_probe.watch_steps()
"""


@dataclass(frozen=True)
class Seconds:
    wall: float
    cpu: float


@dataclass(frozen=True)
class Step:
    seconds: Seconds
    tokens: int
    """Padding is not among them."""
    positions: int
    graphs: int
    """This many have been compiled since the start."""


class Contestant:
    """A program that has run up to its first report, and goes on only when it is given a turn."""

    def __init__(self, command: Sequence[object], parent: Path, *, trains: bool = True) -> None:
        words = list(map(str, command))
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.steps: list[Step] = []
        self._is_launched = str(ROOT / "main.py") in words
        (probe := self.folder / "probe").mkdir()
        (probe / "step_probe.py").symlink_to(ROOT / "benchmarks/step_probe.py")
        if trains:
            is_direct = not self._is_launched and "torch.distributed.run" not in words
            (probe / "sitecustomize.py").write_text(_SITE.format(is_direct=is_direct))
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        environment |= _ENVIRONMENT | {
            "PYTHONPATH": str(probe),
            "BENCHMARK_SOCKET": str(self.folder / "socket"),
        }
        environment["HF_DATASETS_CACHE"] = str(self.folder / "datasets")
        with socket.socket(socket.AF_UNIX) as server, (self.folder / "log").open("wb") as log:
            server.bind(environment["BENCHMARK_SOCKET"])
            server.listen()
            began = time.time()
            self._process = subprocess.Popen(
                words, cwd=self.folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            self._line = self._accept(server)
        trainer = psutil.Process(json.loads(self._line.readline())["pid"])
        if self._is_launched:
            # The first thing that submit.sh does is to write this file.
            began = next(self.folder.glob("results/*/host")).stat().st_mtime
        wall = time.time() - began
        outside = self._process.pid if self._is_launched else os.getpid()
        self._chain = list(itertools.takewhile(lambda p: p.pid != outside, [trainer, *trainer.parents()]))
        self.start = Seconds(wall, self._cpu())

    def step(self) -> bool:
        """Gives the program a turn. Returns false if it had no step left, and has ended."""
        cpu, began = self._cpu(), time.perf_counter()
        self._line.write(b".")
        if not (line := self._line.readline()):
            if self._process.wait():
                raise self._failure()
            return False
        seconds, report = Seconds(time.perf_counter() - began, self._cpu() - cpu), json.loads(line)
        self.steps.append(Step(seconds, report["tokens"], report["positions"], report["graphs"]))
        return True

    def close(self) -> None:
        """A program that still waits for a turn ends when its line does."""
        self._line.close()
        self._process.wait()

    @property
    def output(self) -> Path:
        return next(self.folder.glob("results/*/fine_tuning/output" if self._is_launched else "output"))

    def _accept(self, server: socket.socket) -> Any:
        server.settimeout(1)
        while self._process.poll() is None:
            try:
                with server.accept()[0] as line:
                    return line.makefile("rwb", buffering=0)
            except TimeoutError:
                continue
        raise self._failure()

    def _cpu(self) -> float:
        """Returns the CPU time of the program and of its launchers, with their children that have ended."""
        return float(sum(sum(process.cpu_times()[:4]) for process in self._chain))

    def _failure(self) -> SystemExit:
        return SystemExit(f"{self._process.args!r} failed:\n{(self.folder / 'log').read_text()[-3000:]}")


def launched(*overrides: str) -> list[str]:
    # Waiting for the others to compile is no hang.
    keys = ("cluster=local", "max_restarts=0", "hang_timeout=2h", *overrides)
    return [sys.executable, str(ROOT / "main.py"), *keys]
