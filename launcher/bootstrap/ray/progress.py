"""Tells the launcher how a run's stages stand, in progress.json and on the board.

progress.json: {"format": 1, "job_id", "stages": {<name>: {"state", "reason", "record"}}}, where `record` is the
agent's status.json.
"""

import json
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent import records
from launcher.agent.files import write_atomically
from launcher.agent.records import State
from launcher.bootstrap.ray.layout import PROGRESS_FILE


class Progress:
    """The threads of all running stages share one."""

    def __init__(self, job_id: str, stages: Iterable[str], folder: Path, board: Path) -> None:
        self._job_id, self._folder, self._board = job_id, folder, board
        self._stages: dict[str, dict[str, Any]] = {
            stage: {"state": State.PENDING, "reason": ""} for stage in stages
        }
        self._published = ""
        self._lock = threading.Lock()

    def note(self, stage: str, state: State, reason: str) -> None:
        record = records.read_record(self._folder / stage)
        if record:
            record["metrics"] = records.latest_metrics(self._folder / stage)
        with self._lock:
            if (state, reason) != (self._stages[stage]["state"], self._stages[stage]["reason"]):
                print(f"{stage} {state}{': ' if reason else ''}{reason}", flush=True)
            self._stages[stage] = {"state": state, "reason": reason, "record": record}
            text = json.dumps({"format": 1, "job_id": self._job_id, "stages": self._stages})
            if text != self._published:
                # A disk that is full for a moment must not end the stage.
                with suppress(OSError):
                    write_atomically(self._folder / PROGRESS_FILE, text)
                    self._published = text
            self._mark(stage, state)

    def _mark(self, stage: str, state: State) -> None:
        mark = self._board / f"{stage}.{state}"
        with suppress(OSError):
            if earlier := next(self._board.glob(f"{stage}.*"), None):
                earlier.rename(mark)
            else:
                self._board.mkdir(parents=True, exist_ok=True)
                mark.touch()
