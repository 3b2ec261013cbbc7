"""Decides, on the first node, that a stage stops for good with work left: it is cancelled, or its budget is met."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.agent import board, budget, cancellation, contract, events, process_tree, records
from launcher.agent.group import Message
from launcher.agent.ledger import Ledger
from launcher.agent.notices import Notices
from launcher.agent.records import State
from launcher.agent.spec import JobSpec


class OverBudgetError(BaseException):
    """The budget is met, and the job has not come as far as its program within the grace period."""


class Stopping:
    def __init__(self, stage_dir: Path, spec: JobSpec, ledger: Ledger, nodes: int) -> None:
        self._stage_dir, self._spec, self._ledger = stage_dir, spec, ledger
        # A run that the program launches must not take this job's start for its own.
        self._since = float(os.environ.pop(contract.HELD_SINCE, "") or time.time())
        self._meter = budget.Meter(stage_dir, spec, nodes, self._since)
        self._is_metering = self._may_interrupt = False
        self._deadline = math.inf
        self._over_budget: str | None = None
        self.is_cancelled = False
        self.has_asked = False
        """This says whether a running program has been told to stop."""

    def start(self, warn: Callable[[str], object], notices: Notices) -> None:
        """Starts to count the spend, if there is a budget. Past the grace period, OverBudgetError ends any wait."""
        if not self._spec.budget:
            return

        def interrupt(*_: object) -> None:
            if self._may_interrupt and not notices.is_deferring and not records.is_final(self._ledger.record):
                self._may_interrupt = False
                process_tree.end_descendants(timeout=1)
                raise OverBudgetError

        def on_tick() -> None:
            self._look_at_budget()
            if self._over_budget and time.monotonic() > self._deadline:
                signal.pthread_kill(main_thread, signal.SIGURG)

        main_thread = threading.get_ident()
        self._is_metering = self._may_interrupt = True
        signal.signal(signal.SIGURG, interrupt)
        self._meter.start(warn, on_tick)

    def close(self) -> None:
        self._may_interrupt = False
        if self._is_metering:
            self._meter.close()

    def _allow(self, grace: float) -> None:
        """A later `cancel` can shorten the grace period, never lengthen it."""
        self._deadline = min(self._deadline, time.monotonic() + grace)

    def _look_at_budget(self) -> None:
        if self._spec.budget and not self._over_budget and (reason := self._meter.reason()):
            self._allow(self._spec.budget["grace"])
            self._over_budget = reason

    def look(self) -> bool:
        """Returns whether the stage is to stop."""
        if (grace := cancellation.grace_of(self._stage_dir.parent)) is not None:
            self.is_cancelled = True
            self._allow(grace)
        self._look_at_budget()
        return self.is_due

    @property
    def is_due(self) -> bool:
        return self.is_cancelled or bool(self._over_budget)

    @property
    def _why(self) -> str:
        return "was cancelled" if self.is_cancelled else "met its budget"

    def may_save(self, reports: list[Message]) -> bool:
        """Returns whether the running program of a stage that is to stop is worth waiting for."""
        ledger, self.has_asked = self._ledger, True
        if time.monotonic() >= self._deadline:
            return False
        ledger.note_warning(self._why)
        responses = {report["response"] for report in reports}
        if None in responses:
            return True  # the nodes have yet to hear of it
        if "heeds" in responses or ("gone on" in responses and ledger.is_saving()):
            saving = "met its budget, and taking a last checkpoint"
            ledger.note_reason(cancellation.SAVING if self.is_cancelled else saving)
            return True
        return False

    def end_attempt(self, reports: list[Message]) -> None:
        """A program that ends once it has been asked to is not taken to have finished, whatever its status."""
        left = all(report["exit_status"] == 0 for report in reports)
        paused = any(report["paused"] for report in reports) or (left and self._ledger.saved_since_warning())
        self._ledger.end_attempt(
            "interrupted", self._why + (", and saved its work" if paused else ""), paused
        )

    def outcome(self, was_terminated: bool) -> Message:
        """Returns what the stage's record is to say, and records the event of a budget that is met."""
        self._may_interrupt = False
        if self.is_cancelled:
            # After SIGTERM, a back end must not hold the record back until all files are in place.
            return {"state": State.CANCELLED, "reason": cancellation.REASON, "interrupted": was_terminated}
        reason, ledger, limits = (
            self._meter.reason() or str(self._over_budget),
            self._ledger,
            self._meter.limits,
        )
        if ledger.attempts and "outcome" not in ledger.attempts[-1]:
            ledger.open()  # which ends the attempt of a job that was lost
        last = ledger.attempts[-1] if ledger.attempts else {}
        with suppress(OSError):
            shared = board.DiskBoard(board.folder_of(self._stage_dir, self._spec))
            # Of the many stages that a budget may keep from starting, only the first to find it met has the event.
            if shared.claim("met", f"{limits['hours']}-{limits['dollars']}") or last:
                facts: dict[str, Any] = {"attempt": last.get("number"), **asdict(self._meter.spent())}
                events.add_event(self._stage_dir, "budget", reason, last.get("step"), **facts)
        if not last:
            return {
                "state": State.SKIPPED,
                "reason": budget.not_started(reason),
                "at_fault": self._spec.stage,
            }
        if last.get("checkpoint") is not None:
            reason += f"; its checkpoint is of step {last['checkpoint']}"
        return {"state": State.FAILED, "reason": reason}

    def of_attempt(self) -> dict[str, object]:
        """Returns what spending.py needs to know of an attempt that begins now."""
        earlier = self._ledger.attempts[-1:]
        held_since = max([self._since, *(attempt.get("ended") or 0 for attempt in earlier)])
        facts: dict[str, object] = {"prepared": round(max(0.0, time.time() - held_since), 3)}
        if self._spec.dollars_per_hour is not None:
            facts["dollars_per_hour"] = self._spec.dollars_per_hour
        return facts | ({"metered": True} if self._spec.budget else {})

    def of_record(self) -> dict[str, object]:
        """Notes this job's spend, for the jobs that follow it. Returns that of all jobs, for `resume`."""
        if not self._spec.budget:
            return {}
        with suppress(OSError):
            self._meter.write()
        return {records.BUDGET_SPENT: asdict(self._meter.spent())}
