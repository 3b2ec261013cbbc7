"""Lets a trainer tell the agent that the next attempt will do better, so that the restart costs none of max_restarts.

The trainer's first rank keeps a note, which counts for its own attempt only:

    {"attempt", "rolled_back": true}                  it has gone back to a good checkpoint, and is about to exit
    {"attempt", "causes", "smaller": {...} | null}    what to try if it fails for one of these causes
    {"attempt", "causes", "refusal": "..."}           why it must then not be started again
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent.causes import OF_MEMORY, cause_of
from launcher.agent.files import read_json

NOTE_FILE = ".healing.json"
LIMITS = "LAUNCHER_MEMORY_LIMITS"
"""The agent hands the newest `smaller` to every rank in this variable, since nodes may share no disk."""
NOTHING_LEFT = "its micro-batch and its recomputation leave nothing more to save"

_KILLED = re.compile(r"killed by signal|exited with status 137$|has died")
_KILL_COUNT = re.compile(r"^oom_kill (\d+)", re.M)


def judge(stage_dir: Path, attempts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns what to add to the record of the last attempt, which has failed: `healed`, `hopeless` or nothing."""
    attempt, note = attempts[-1], read_json(stage_dir / NOTE_FILE)
    note = note if note.get("attempt") == attempt["number"] else {}
    if note.get("rolled_back"):
        return {"healed": "rollback"}
    cause = cause_of(attempt["reason"]).name
    if cause not in OF_MEMORY:
        return {}
    is_in_training = cause in note.get("causes", ())
    if is_in_training and note.get("refusal"):
        return {"hopeless": note["refusal"]}
    if is_in_training and note.get("smaller") not in (None, _limits(attempts)):
        return {"healed": "out_of_memory", "limits": note["smaller"]}
    # Memory that has leaked or become fragmented is whole again after a restart.
    if attempt["saved"]:
        return {}
    return {"hopeless": NOTHING_LEFT if is_in_training else "a restart would need as much memory"}


def variables(attempts: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    return {LIMITS: json.dumps(_limits(attempts) or {})}


def _limits(attempts: Sequence[Mapping[str, Any]]) -> object:
    return next((attempt["limits"] for attempt in reversed(attempts) if "limits" in attempt), None)


class KernelKills:
    """Tells the kernel's killing for want of memory from any other SIGKILL, by the count that the kernel keeps."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._before = self._count()

    def explaining(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """Returns an attempt's outcome on this node, with the cause of its kill if there has been one since."""
        failure = outcome["failure"]
        if not (failure and _KILLED.search(failure["reason"]) and self._count() > self._before):
            return outcome
        reason = f"{failure['reason']}, as the node ran out of memory"
        return {**outcome, "failure": {**failure, "reason": reason, "is_echo": False}}

    def _count(self) -> int:
        """Returns the kills in this process's control group, or else on the whole machine."""
        files, top = [], self._root / "sys/fs/cgroup"
        with suppress(OSError):
            for line in (self._root / "proc/self/cgroup").read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                # A container sees its own group at the top, whatever the path says.
                for group in (path.lstrip("/"), ""):
                    if "memory" in controllers.split(","):
                        files.append(top / "memory" / group / "memory.oom_control")
                    elif not controllers:
                        files.append(top / group / "memory.events")
        for file in (*files, self._root / "proc/vmstat"):
            with suppress(OSError):
                if found := _KILL_COUNT.search(file.read_text()):
                    return int(found[1])
        return 0
