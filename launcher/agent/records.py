"""Reads and writes the agent's records. Schedulers forget jobs, so these are the truth about a finished stage.

status.json: {"format": 1, "state", "reason", "interrupted", "started", "ended", "last_lines", "metrics", "round",
              "attempts": [{"number", "started", "ended", "outcome", "reason", "step", "checkpoint", "useful", ...}]}

`interrupted` means that the job was ended from outside, so the scheduler may know more, or start it again.
A record from before the stage's last `resume` has a lower `round` than job.json, and only its attempts count.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from launcher.agent import contract
from launcher.agent.events import EVENTS_FILE, read_events
from launcher.agent.files import read_json, write_atomically
from launcher.agent.spec import SPEC_FILE

RECORD_FILE = "status.json"
WARNINGS_FILE = "warnings.txt"
"""This file in the stage's folder holds one warning a line, from the launch and from the job."""
DATA_FILE = "data.json"
"""This file in the stage's folder says what became of each record that the stage read."""
SELECTION_FILE = "selection.json"
"""This file in the stage's folder says which step was published and why, if the validation loss decided that."""
SAMPLES_FILE = "samples.jsonl"
"""This file in the stage's folder holds a few of the model's answers, an object a line."""
ROLLBACKS_FILE = "rollbacks.json"
"""This file in the stage's folder lists the records that training has skipped after it diverged."""
ACCOUNTS = (DATA_FILE, SELECTION_FILE, EVENTS_FILE, ROLLBACKS_FILE)
"""These small files say how the stage came to its result, and go wherever that goes."""
RESULTS_FILE = "output/results.json"
BUDGET_SPENT = "budget_spent"
"""Under a budget, this key of a record has the `hours` and `dollars` of the whole run or sweep when the job ended."""

SECONDS_LEFT = "seconds_left"

_LARGEST_RESULTS = 1 << 20
_MOST_EVENTS = 50


class State(str, Enum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"

    def __str__(self) -> str:
        return str(self.value)

    @property
    def is_over(self) -> bool:
        return self not in (State.PENDING, State.RUNNING)


EXIT_FAILED = 1
EXIT_SKIPPED = 70
EXIT_INTERRUPTED = 75


def exit_status(record: Mapping[str, Any]) -> int:
    """Returns the agent's exit status for a stage that ended with this record."""
    if record.get("interrupted"):
        return EXIT_INTERRUPTED
    return {"succeeded": 0, "skipped": EXIT_SKIPPED}.get(record["state"], EXIT_FAILED)


def is_final(record: Mapping[str, Any] | None) -> bool:
    return bool(record and State(record["state"]).is_over and not record.get("interrupted"))


def write_record(stage_dir: Path, record: Mapping[str, Any]) -> None:
    write_atomically(stage_dir / RECORD_FILE, json.dumps({"format": 1, **record}, indent=1) + "\n")


def read_record(stage_dir: Path) -> dict[str, Any] | None:
    record = read_json(stage_dir / RECORD_FILE)
    return current(record, stage_dir) if record.get("state") in list(State) else None


def is_damaged(stage_dir: Path) -> bool:
    return (stage_dir / RECORD_FILE).exists() and read_record(stage_dir) is None


def round_of(stage_dir: Path) -> int:
    return int(read_json(stage_dir / SPEC_FILE).get("round", 0))


def current(record: Mapping[str, Any], stage_dir: Path) -> dict[str, Any]:
    """Returns the record, or its history alone if `resume` has reopened the stage since. A success always stands."""
    if record.get("state") == State.SUCCEEDED or record.get("round", 0) >= round_of(stage_dir):
        return dict(record)
    history = {name: record[name] for name in ("started", "round", "keeper", "attempts") if name in record}
    return {"state": State.PENDING.value, "reason": "", **history}


def log_file(stage_dir: Path, node: int) -> Path:
    return stage_dir / "logs" / f"node-{node}.log"


def last_lines(path: Path, most_bytes: int = 32768) -> list[str]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return []
    return lines[1:] if start else lines


def latest_metrics(stage_dir: Path) -> dict[str, Any]:
    """Returns the newest value of each figure near the end of metrics.jsonl, and `seconds_left` if those lines tell."""
    latest: dict[str, Any] = {}
    marks: list[tuple[float, float]] = []
    for line in last_lines(stage_dir / "metrics.jsonl"):
        try:
            figures = dict(json.loads(line))
        except (ValueError, TypeError):
            continue  # half written, or from a script with other ideas
        step, moment = map(numbers_in(figures).get, ("step", "time"))
        if step is not None and moment is not None:
            # The pace counts from the last restart or rollback.
            if figures.get("attempt") != latest.get("attempt") or (marks and step < marks[-1][0]):
                marks = []
            marks.append((step, moment))
        latest.update(figures)
    total = numbers_in(latest).get("total_steps")
    if marks and total and marks[0][0] < marks[-1][0] < total:
        (first_step, began), (last_step, now) = marks[0], marks[-1]
        latest[SECONDS_LEFT] = round((total - last_step) * (now - began) / (last_step - first_step), 1)
    return latest


def add_warning(stage_dir: Path, message: str) -> None:
    with (stage_dir / WARNINGS_FILE).open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(" ".join(message.split()) + "\n")


def warn(message: str) -> None:
    """Puts a job's warning in its log, and where `status` and the report find it. Call it on one rank."""
    print(f"warning: {message}", file=sys.stderr, flush=True)
    if folder := os.environ.get(contract.STAGE_DIR):
        with suppress(OSError):
            add_warning(Path(folder), message)


def remarks(stage_dir: Path) -> dict[str, Any]:
    """Returns the stage's `warnings`, each once, and whichever it has of `data`, `selection`, `events` and results."""
    found: dict[str, Any] = {"warnings": list(dict.fromkeys(last_lines(stage_dir / WARNINGS_FILE)))}
    with suppress(OSError, ValueError):
        found["data"] = json.loads((stage_dir / DATA_FILE).read_text(encoding="utf-8"))
    if selection := read_json(stage_dir / SELECTION_FILE):
        found["selection"] = selection
    if events := read_events(stage_dir):
        found["events"] = events[-_MOST_EVENTS:]
    return found | _results(stage_dir / RESULTS_FILE)


def _results(file: Path) -> dict[str, dict[str, float | None]]:
    """Returns `results` and `base_results`, as far as the file has them. A script may write anything by its name."""
    try:
        saved = read_json(file) if file.stat().st_size <= _LARGEST_RESULTS else {}
    except (OSError, RecursionError):
        return {}
    base = saved.get("base")
    parts = {
        "results": numbers_in(saved.get("metrics")),
        "base_results": numbers_in(base.get("metrics") if isinstance(base, dict) else None),
    }
    return {name: figures for name, figures in parts.items() if figures}


def numbers_in(figures: object) -> dict[str, float | None]:
    """Returns the entries of a JSON object that are numbers. None stands for one that is not finite."""
    return {
        name: value if value is not None and abs(value) <= sys.float_info.max else None
        for name, value in (figures.items() if isinstance(figures, dict) else ())
        if value is None or type(value) in (int, float)
    }
