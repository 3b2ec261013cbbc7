"""Holds a job to the budget of its run or sweep.

Each job keeps one file on the board, {"hours", "nodes", "dollars_per_hour", "is_over"}, and reads those of the others.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent import board
from launcher.agent.files import read_json, write_json
from launcher.agent.spec import JobSpec
from launcher.agent.spending import Spend, used_up

SPEND = "spend"
"""The jobs' files lie in this folder of the board."""

_USED_UP = re.compile(r"budget\.(hours|dollars)=\S+ is used up")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0


def is_the_cause(reason: str) -> bool:
    return bool(_USED_UP.search(reason))


def key_in(reason: str) -> str:
    """Returns the key of the limit that a stage with this reason has met."""
    found = _USED_UP.search(reason)
    assert found is not None
    return f"budget.{found[1]}"


def not_started(reason: str) -> str:
    """Returns the reason of a stage that the budget has kept from starting, given that of any stage that met it."""
    found = _USED_UP.search(reason)
    assert found is not None
    return f"not started: {found[0]}; resume with a larger one"


class Meter:
    """Counts on a job's first node, from the moment `since` at which the job got its nodes."""

    def __init__(self, stage_dir: Path, spec: JobSpec, nodes: int, since: float) -> None:
        self.limits: Mapping[str, Any] = spec.budget or {}
        self.folder = board.folder_of(stage_dir, spec) / SPEND
        # A job whose agents the scheduler starts anew keeps its `since`, and so its file.
        self.file = self.folder / f"{spec.run_id}.{spec.stage}.{since:.6f}.json"
        self._facts = {"nodes": nodes, "dollars_per_hour": spec.dollars_per_hour}
        self._since = since
        self._others: dict[str, Mapping[str, Any]] = {}
        self._lock = threading.Lock()
        self._is_over = threading.Event()

    def _own(self) -> dict[str, Any]:
        hours = max(0.0, time.time() - self._since) / 3600
        return {"hours": hours, **self._facts, "is_over": self._is_over.is_set()}

    def _dollars_an_hour(self, job: Mapping[str, Any]) -> float:
        """A job from before the prices were given counts at the highest of them."""
        price = job["dollars_per_hour"]
        return float(job["nodes"] * (self.limits["highest_price"] if price is None else price))

    def spent(self) -> Spend:
        """Returns what all jobs have spent, the others as they were last read."""
        jobs = (self._own(), *self._others.values())
        each = (Spend(job["hours"], job["hours"] * self._dollars_an_hour(job)) for job in jobs)
        return sum(each, Spend(**self.limits["unmetered"]))

    def reason(self) -> str | None:
        """Returns which limit is met, if one is."""
        for unit, amount in used_up(self.limits, self.spent()).items():
            return f"budget.{unit}={self.limits[unit]:g} is used up ({amount:.6g} spent)"
        return None

    def write(self) -> None:
        with self._lock:
            write_json(self.file, self._own())

    def read(self) -> None:
        others = dict(self._others)
        for name in os.listdir(self.folder):
            is_news = name.endswith(".json") and name != self.file.name
            if is_news and not others.get(name, {}).get("is_over") and (job := read_json(self.folder / name)):
                others[name] = job
        self._others = others

    def start(self, warn: Callable[[str], object], on_tick: Callable[[], object]) -> None:
        """Looks at the board now, and from then on in a thread, since preparing a node blocks the main one."""
        problems = set()

        def look() -> None:
            for step in (self.write, self.read):
                try:
                    step()
                except OSError as error:
                    if error.errno not in problems:
                        problems.add(error.errno)
                        warn(
                            f"budget: what other jobs spend may be missed, and they may miss this one: {error}"
                        )

        def keep_looking() -> None:
            while not self._is_over.wait(self._pause()):
                look()
                on_tick()

        look()
        threading.Thread(target=keep_looking, daemon=True).start()

    def _pause(self) -> float:
        """Returns a quarter of the time left at the present rate. Many jobs look less often, to spare the disk."""
        going = [job for job in (self._own(), *self._others.values()) if not job["is_over"]]
        spent, hours_left = self.spent(), float("inf")
        if self.limits["hours"] and going:
            hours_left = (self.limits["hours"] - spent.hours) / len(going)
        if self.limits["dollars"] and (rate := sum(map(self._dollars_an_hour, going))):
            hours_left = min(hours_left, (self.limits["dollars"] - (spent.dollars or 0)) / rate)
        pause = min(_LONGEST_PAUSE, hours_left * 3600 / 4) if hours_left > 0 else 1
        return max(_SHORTEST_PAUSE, len(going) / 50, pause)

    def close(self) -> None:
        self._is_over.set()
        with suppress(OSError):
            self.write()
