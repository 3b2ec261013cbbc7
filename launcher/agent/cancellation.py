"""Passes `cancel` on to the agents, as a file in the run folder that holds the time left for a checkpoint."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent import records
from launcher.agent.files import write_atomically

FILE = "cancelled"
REASON = "cancelled by the user"
SAVING = "cancelled, and taking a last checkpoint"
"""This is the record's reason while the agent waits for its program."""

_ANSWER_SECONDS = 15
"""An agent answers within a second. One that has not by now has died, or cannot see the file."""


def mark(run_dir: Path, grace: int) -> None:
    """Cancels the run, and gives its programs this many seconds to checkpoint."""
    write_atomically(run_dir / FILE, f"{grace}\n")


def grace_of(run_dir: Path) -> int | None:
    """Returns the seconds that `mark` gave, or None if the run has not been cancelled."""
    with suppress(OSError):
        # NFS remembers that a file is absent until its folder is opened.
        os.close(os.open(run_dir, os.O_RDONLY))
        text = (run_dir / FILE).read_text(errors="replace").strip()
        return int(text) if text.isdecimal() else 0
    return None


def is_at_work(record: Mapping[str, Any] | None) -> bool:
    """Returns whether the record shows an attempt that has begun and not ended."""
    if not record or record["state"] != records.State.RUNNING:
        return False
    return bool(record["attempts"]) and "outcome" not in record["attempts"][-1]


def wait_for_checkpoints(
    poll: Callable[[], Iterable[Mapping[str, Any] | None]], grace: int, pause: float = 0.1
) -> None:
    """Returns once the agents have ended their programs, or have had their time. `poll` gives their records."""
    started = time.monotonic()
    while grace and (working := [record for record in poll() if record and is_at_work(record)]):
        has_answered = any(record["reason"] == SAVING for record in working)
        limit = grace + _ANSWER_SECONDS if has_answered else min(grace, _ANSWER_SECONDS)
        if time.monotonic() - started > limit:
            return
        time.sleep(pause)
