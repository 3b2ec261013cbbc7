"""Keeps `events.jsonl`: what a stage did by itself that a person should know, such as healing or meeting its budget.

A line is {"kind", "message", "step", "attempt", "time"}, and any further facts of that kind.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent import contract
from launcher.agent.files import append_line

EVENTS_FILE = "events.jsonl"


def add_event(
    stage_dir: Path, kind: str, message: str, step: int | None = None, **facts: object
) -> dict[str, Any]:
    """Records an event, and returns it. Call it on the first node, in one process, which also logs the message."""
    attempt = int(os.environ.get(contract.ATTEMPT) or 0) or None
    event = {"kind": kind, "message": message, "step": step, "attempt": attempt, "time": time.time(), **facts}
    append_line(stage_dir / EVENTS_FILE, json.dumps(event))
    return event


def read_events(stage_dir: Path) -> list[dict[str, Any]]:
    """Returns the events, oldest first. Lines that are none are left out: a script may use the file's name too."""
    events = []
    with suppress(OSError), (stage_dir / EVENTS_FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                event = json.loads(line)
                is_whole = isinstance(event, dict) and {"kind", "message", "step", "attempt"} <= event.keys()
                if is_whole and isinstance(event.get("time"), (int, float)):
                    events.append(event)
    return events
