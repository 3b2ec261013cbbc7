"""Keeps the first node's record of a stage: its attempts, whether to retry, and the outcome."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from launcher.agent import contract, healing, records, saved_work
from launcher.agent.causes import cause_of
from launcher.agent.files import write_atomically
from launcher.agent.notices import notices_for
from launcher.agent.records import State

_FEWEST_IDLE_INTERRUPTIONS = 2
"""This many are allowed in a row whatever max_restarts says: a job can be pre-empted before its first step."""
_TRIES_ON_A_FULL_DISK = 3
_SPARE_FILE, _SPARE_BYTES = ".spare", 1 << 17
"""This file holds room for the last record, should the program fill the disk."""

Entry = dict[str, Any]


class SupersededError(Exception):
    """A newer attempt runs elsewhere: this agent's node was given up for lost."""


class Ledger:
    def __init__(self, stage_dir: Path, max_restarts: int) -> None:
        self._stage_dir, self._checkpoints = stage_dir, stage_dir / "checkpoints"
        self._max_restarts = max_restarts
        self._round = records.round_of(stage_dir)
        self._first_own = 0
        self.has_private_source = False
        self._written_when_warned: float | None = None
        self.read()

    def read(self) -> None:
        self.record: Entry = records.read_record(self._stage_dir) or {"state": State.PENDING, "attempts": []}
        self._keeper = self.record.get("keeper")

    @property
    def attempts(self) -> list[Entry]:
        attempts: list[Entry] = self.record["attempts"]
        return attempts

    @property
    def _this_round(self) -> list[Entry]:
        """Returns the attempts since the last `resume`, which starts the count of restarts anew."""
        return [attempt for attempt in self.attempts if attempt.get("round", 0) == self._round]

    @property
    def _open_attempt(self) -> Entry | None:
        return self.attempts[-1] if self.attempts and "outcome" not in self.attempts[-1] else None

    def require_current(self) -> None:
        written = records.read_record(self._stage_dir)
        if written and written.get("keeper") not in (self._keeper, self.record.get("keeper")):
            raise SupersededError

    def _save(self, state: State, reason: str, **more: object) -> None:
        self.require_current()
        self.record = {
            "state": state.value,
            "reason": reason,
            "started": self.record.get("started", time.time()),
            "round": self._round,
            "keeper": self._keeper,
            **({"private": True} if self.has_private_source or self.record.get("private") else {}),
            **more,
            **records.remarks(self._stage_dir),
            "attempts": self.attempts,
        }
        records.write_record(self._stage_dir, self.record)

    def note_remarks(self) -> None:
        """Saves new warnings, results and accounts of the data, for a launcher that sees nothing but the record."""
        if any(self.record.get(name) != value for name, value in records.remarks(self._stage_dir).items()):
            with suppress(OSError):
                self._save(State.RUNNING, self.record["reason"])

    def open(self) -> None:
        """Takes the stage over from whichever agent had it before."""
        if left := self._open_attempt:
            warning = left.get("warning") or (
                notices_for(left.get("job", "")) and "was ended by the scheduler"
            )
            outcome = "interrupted" if warning else "lost"
            self.end_attempt(
                outcome, warning or "its job was ended without warning", ended=self._last_sign(left)
            )
        self._keeper, self._first_own = os.urandom(8).hex(), len(self.attempts)
        with self.spare_room():
            self._save(State.RUNNING, "preparing")

    @contextmanager
    def spare_room(self) -> Iterator[None]:
        """Within this block, a little can be written to a full disk. The room is set aside anew afterwards."""
        with suppress(OSError):
            (self._stage_dir / _SPARE_FILE).unlink()
        yield
        with suppress(OSError):
            (self._stage_dir / _SPARE_FILE).write_bytes(os.urandom(_SPARE_BYTES))

    @property
    def saved_before_full_disk(self) -> int | None:
        """Returns the newest checkpoint's step, if there is one and a full disk ended the last attempt."""
        last = self._this_round[-1] if self._this_round else {}
        return last.get("checkpoint") if cause_of(last.get("reason", "")).name == "disk_full" else None

    def _last_sign(self, attempt: Entry) -> float:
        times = [
            _working_since(attempt),
            saved_work.last_written(self._checkpoints),
        ]
        with suppress(OSError):
            times.append((self._stage_dir / "metrics.jsonl").stat().st_mtime)
        return max(times)

    def begin_attempt(self, **facts: object) -> int:
        number, self._written_when_warned = len(self.attempts) + 1, None
        self.attempts.append(
            {
                "number": number,
                "round": self._round,
                "job": os.environ.get(contract.GROUP, ""),
                "nodes": int(os.environ.get("NNODES", "1")),
                "started": time.time(),
                **facts,
                "found": [
                    saved_work.newest_step(self._checkpoints),
                    saved_work.last_written(self._checkpoints),
                ],
            }
        )
        self._save(State.RUNNING, f"attempt {number}" if number > 1 else "")
        write_atomically(self._stage_dir / contract.ATTEMPT_FILE, f"{number}\n")
        return number

    def note(self, name: str, value: object) -> None:
        """Writes a fact about the open attempt at once, since the agent may not live to end it."""
        if (attempt := self._open_attempt) and name not in attempt:
            attempt[name] = value
            with suppress(OSError):
                self._save(State.RUNNING, self.record["reason"])

    def note_reason(self, reason: str) -> None:
        if reason != self.record["reason"]:
            with suppress(OSError):
                self._save(State.RUNNING, reason)

    def note_warning(self, warning: str) -> None:
        if self._written_when_warned is None:
            self._written_when_warned = saved_work.last_written(self._checkpoints)
        self.note("warning", warning)

    def _progress(self, attempt: Entry, paused: bool) -> Entry:
        """Returns how far the attempt has come, and whether a later one would start further on than it did."""
        step = records.latest_metrics(self._stage_dir).get("step")
        checkpoint, written = (
            saved_work.newest_step(self._checkpoints),
            saved_work.last_written(self._checkpoints),
        )
        found_checkpoint, found_written = attempt.get("found", (None, 0.0))
        saved, gains = written != found_written, [a for a in self._this_round if a.get("progressed")]
        if checkpoint is not None:
            progressed = _exceeds(checkpoint, [found_checkpoint, *(a["checkpoint"] for a in gains)])
        elif isinstance(step, (int, float)):
            progressed = (saved or paused) and _exceeds(step, [a["step"] for a in gains])
        else:
            # Files alone prove nothing: a script that always starts afresh writes them too.
            progressed = saved and paused
        return {
            "step": step,
            "checkpoint": checkpoint,
            "saved": written if saved else None,
            "progressed": progressed,
        }

    def end_attempt(
        self, outcome: str, reason: str, paused: bool = False, ended: float | None = None
    ) -> None:
        """Ends the open attempt, if there is one, as `succeeded`, `failed`, `lost` or `interrupted`."""
        if not (attempt := self._open_attempt):
            return
        ended = ended or time.time()
        attempt.update(self._progress(attempt, paused), ended=ended, outcome=outcome, reason=reason)
        kept_until = ended if paused or outcome == "succeeded" else min(ended, attempt["saved"] or 0)
        attempt["useful"] = round(max(0.0, kept_until - _working_since(attempt)), 3)
        attempt.pop("found", None)
        if outcome == "failed":
            attempt.update(healing.judge(self._stage_dir, self.attempts))

    def saved_since_warning(self) -> bool:
        return self._written_when_warned not in (None, saved_work.last_written(self._checkpoints))

    def is_saving(self) -> bool:
        """Returns whether a checkpoint has been begun since the warning, and not finished."""
        return self.saved_since_warning() and saved_work.has_unfinished(self._checkpoints)

    def job_has_progressed(self) -> bool:
        """Returns whether any attempt of these agents has saved progress."""
        attempt = self._open_attempt
        ended = any(own.get("progressed") for own in self.attempts[self._first_own :])
        return ended or bool(attempt and self._progress(attempt, paused=False)["progressed"])

    def reason_to_give_up(self) -> str | None:
        """Returns why there is to be no further attempt, or None if there may be one."""
        attempts = self._this_round
        if attempts and attempts[-1].keys() & {"healed", "hopeless"}:
            return attempts[-1].get("hopeless")
        # Healing has bounds of its own.
        faults = [a for a in attempts if a.get("outcome") in ("failed", "lost") and "healed" not in a]
        idle = list(
            takewhile(lambda a: a.get("outcome") == "interrupted" and not a.get("progressed"), attempts[::-1])
        )
        if len(idle) > max(self._max_restarts, _FEWEST_IDLE_INTERRUPTIONS):
            return f"it was interrupted {len(idle)} times in a row and saved no progress"
        if len(faults) > self._max_restarts:
            return "no restart is left"
        if attempts and attempts[-1].get("outcome") == "failed":
            tries = cause_of(attempts[-1]["reason"]).tries
            if self.saved_before_full_disk is not None:
                tries = _TRIES_ON_A_FULL_DISK
            last = attempts[-tries:]
            if tries == 1:
                return "a restart cannot mend this"
            # Kills and hangs often come from outside: one during the start is not at the step of the one before.
            endings = {(_ending(attempt), tries > 2 and "working" in attempt) for attempt in last}
            if len(last) == tries and len(endings) == 1 and not last[-1]["saved"]:
                return "it failed in the same way again, with no progress"
        return None

    def close(self, state: State, reason: str = "", lines: Sequence[str] = (), **more: object) -> int:
        """Records the outcome, and returns the agents' exit status."""
        metrics = records.latest_metrics(self._stage_dir)
        with suppress(OSError):
            (self._stage_dir / _SPARE_FILE).unlink()
        self._save(state, reason, ended=time.time(), last_lines=list(lines), metrics=metrics, **more)
        return records.exit_status(self.record)


def _working_since(attempt: Entry) -> float:
    """A program that gives no sign of its steps is taken to work from its start."""
    return float(attempt.get("working") or attempt.get("started") or time.time())


def _exceeds(value: float, earlier: Sequence[object]) -> bool:
    return all(value > other for other in earlier if isinstance(other, (int, float)))


def _ending(attempt: Entry) -> str:
    """Returns a value that is equal for two attempts that met the same fault at the same place, on whichever rank."""
    kind = re.sub(r"^(node \d+: )?(rank \d+: )?|: .*|\d+", "", attempt["reason"])
    return f"{attempt['outcome']} {kind} {attempt['step']} {attempt['checkpoint']}"
