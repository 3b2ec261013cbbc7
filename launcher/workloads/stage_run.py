"""Gives a workload its stage: settings, folders, inputs, metrics, and the files that it shares with the agent."""

import faulthandler
import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import yaml

from launcher.agent import contract
from launcher.agent.events import add_event
from launcher.agent.files import append_line, read_json
from launcher.settings import dotted
from launcher.settings.base import FEWER_NODES_FILE, config_key, with_values
from launcher.workloads.imports import hide_unused_deepspeed
from launcher.workloads.memory_limits import MemoryLimits
from launcher.workloads.sigterm import defer_sigterm
from validations.errors import LauncherError
from validations.types import Settings

S = TypeVar("S", bound=Settings)


class WorkloadError(LauncherError):
    """Reports an error that the user can fix. Its message names the cause and the fix, and needs no traceback."""


@dataclass(frozen=True)
class StageRun(Generic[S]):
    settings: S
    folder: Path
    planned_nodes: int | None = None
    """This is set if the job has fewer nodes than that. The settings are those for the nodes that it has."""
    limits: MemoryLimits = field(default_factory=MemoryLimits)
    """The settings are within these already."""
    _unlimited: S | None = None

    @classmethod
    def load(cls, model: type[S]) -> "StageRun[S]":
        folder = Path(os.environ[contract.STAGE_DIR])
        saved = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))
        nodes, planned = os.environ.get("NNODES", ""), dotted.get(saved, "trainer.num_nodes")
        changes = {} if nodes == str(planned) else read_json(folder / FEWER_NODES_FILE).get(nodes, {})
        limits = MemoryLimits.of(folder, saved)
        for key, value in changes.items():
            dotted.put(saved, key, value)
        settings = model.model_validate(saved)
        limited = with_values(settings, limits.changes(settings)) if limits.are_set else settings
        return cls(limited, folder, planned if changes else None, limits, settings)

    @property
    def planned(self) -> S:
        """Returns the settings before any limit on memory. Their batch decides how much is validated."""
        return self._unlimited or self.settings

    @property
    def output_dir(self) -> Path:
        return self.folder / "output"

    @property
    def checkpoint_dir(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def attempt(self) -> int:
        return int(os.environ.get(contract.ATTEMPT, "1"))

    @property
    def shared_storage(self) -> bool:
        return os.environ.get(contract.SHARED_STORAGE) != "0"

    def key(self, name: str) -> str:
        """Returns a key of these settings as it is typed on the command line."""
        return f"{config_key(self.folder.name)}.{name}"

    def input(self, name: str) -> Path | None:
        """Returns the folder that an earlier stage made for the `Need` of this name."""
        path = os.environ.get(contract.INPUT_PREFIX + name.upper())
        return Path(path) if path else None

    def log_metrics(self, step: int, **figures: float) -> None:
        """Adds a line to metrics.jsonl; call it on one rank. `total_steps` lets the live view show the time left."""
        self.require_newest_attempt()
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        line = json.dumps({"step": step, **finite, "time": round(time.time(), 3), "attempt": self.attempt})
        append_line(self.folder / "metrics.jsonl", line)

    def log_event(self, kind: str, message: str, step: int | None = None, **facts: object) -> None:
        """Tells the log, `status`, the report and `notify` what the stage did by itself; call it on rank 0."""
        self.require_newest_attempt()
        print(message, flush=True)
        add_event(self.folder, kind, message, step, **facts)

    def heartbeat(self) -> None:
        """Tells the agent that work goes on. After the first call, a long silence counts as a hang."""
        _touch(contract.HEARTBEAT_FILE)

    def stop_requested(self) -> bool:
        """Says whether this node has been asked to stop. Nodes learn it at different moments, so ranks must agree."""
        _announce_stop_support(True)
        return os.path.exists(os.environ.get(contract.STOP_FILE, ""))

    def mark_paused(self) -> None:
        """Tells the agent that the work is saved but unfinished. The workload should then return normally."""
        _touch(contract.PAUSED_FILE)

    def require_newest_attempt(self) -> None:
        """Fails if a newer attempt has begun. Call it before publishing: a cut-off process can outlive its attempt."""
        marker = self.folder / contract.ATTEMPT_FILE
        if contract.ATTEMPT in os.environ and marker.exists() and int(marker.read_text()) > self.attempt:
            raise WorkloadError(f"attempt {self.attempt} has been replaced by a newer one")


def _announce_stop_support(is_supported: bool) -> None:
    """Tells the agent whether `cancel` should wait for this program."""
    if path := os.environ.get(contract.HEEDS_STOP_FILE):
        with suppress(OSError):
            Path(path).write_text(str(int(is_supported)))


def _touch(variable: str) -> None:
    if path := os.environ.get(variable):
        Path(path).touch()


def show_stacks_when_hung() -> None:
    """Prints all stacks on SIGUSR2, which the agent sends to a hung rank."""
    faulthandler.register(signal.SIGUSR2, all_threads=True)


def run_workload(model: type[S], work: Callable[[StageRun[S]], None]) -> None:
    """Runs `work` on the stage's settings, and turns our errors into messages. Every workload's `__main__` calls it."""
    show_stacks_when_hung()
    defer_sigterm()
    _announce_stop_support(False)
    try:
        run = StageRun.load(model)
        hide_unused_deepspeed(run.settings)
        work(run)
    except LauncherError as error:
        sys.exit(f"error: {error}")
