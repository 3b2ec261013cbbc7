"""The first node's account of a stage: its attempts, whether to try again, and the outcome."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.agent import checkpoints, contract, records
from launcher.agent.records import State


class SupersededError(Exception):
    """A newer attempt runs elsewhere: this agent's node was given up for lost."""


class Ledger:
    def __init__(self, stage_dir: Path, max_restarts: int) -> None:
        self._stage_dir = stage_dir
        self._max_restarts = max_restarts
        self.record: dict[str, Any] = records.read_record(stage_dir) or {
            "state": State.PENDING,
            "attempts": [],
        }

    @property
    def _attempts(self) -> list[dict[str, Any]]:
        attempts: list[dict[str, Any]] = self.record["attempts"]
        return attempts

    def _save(self, state: State, reason: str, **more: object) -> None:
        written = records.read_record(self._stage_dir)
        if written and len(written["attempts"]) > len(self._attempts):
            raise SupersededError
        started = self.record.get("started", time.time())
        self.record = {
            "state": state.value,
            "reason": reason,
            "started": started,
            **more,
            "attempts": self._attempts,
        }
        records.write_record(self._stage_dir, self.record)

    def open(self) -> None:
        self.end_attempt("lost", "its first node was lost")
        self._save(State.RUNNING, "preparing")

    def begin_attempt(self) -> int:
        number = len(self._attempts) + 1
        self._attempts.append({"number": number, "started": time.time()})
        self._save(State.RUNNING, f"attempt {number}" if number > 1 else "")
        records.write_atomically(self._stage_dir / contract.ATTEMPT_FILE, f"{number}\n")
        return number

    def end_attempt(self, outcome: str, reason: str) -> None:
        """Does nothing if none is open. Outcomes: succeeded, failed, lost, interrupted."""
        if self._attempts and "outcome" not in self._attempts[-1]:
            saved = checkpoints.complete(self._stage_dir / "checkpoints")
            self._attempts[-1].update(
                ended=time.time(),
                outcome=outcome,
                reason=reason,
                step=records.latest_metrics(self._stage_dir).get("step"),
                checkpoint=checkpoints.step_of(saved[-1]) if saved else None,
            )

    def may_restart(self) -> bool:
        faults = [attempt for attempt in self._attempts if attempt.get("outcome") in ("failed", "lost")]
        # The same step twice means that the fault is in the work, and a third try would end there too.
        ends = [(fault["outcome"], fault["step"], fault["checkpoint"]) for fault in faults[-2:]]
        repeats = len(ends) == 2 and ends[0] == ends[1] and ends[0][0] == "failed"
        return len(faults) <= self._max_restarts and not repeats

    def close(self, state: State, reason: str = "", lines: Sequence[str] = (), **more: object) -> int:
        """Returns the agents' exit status."""
        metrics = records.latest_metrics(self._stage_dir)
        self._save(state, reason, ended=time.time(), last_lines=list(lines), metrics=metrics, **more)
        return records.exit_status(self.record)
