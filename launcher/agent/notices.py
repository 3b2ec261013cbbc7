"""Collects what the outside world tells an agent: signals, a back end's notices, and a time limit of its own."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.agent import contract, records

_TIME_LIMIT_GRACE_SECONDS = 60
_MARGIN_SECONDS = 5
_HANDOVER_SECONDS = 20
"""This long before the scheduler's limit, the agent ends the program and asks for a new job."""
_NEARLY_UP = "was warned that its time is nearly up"


def notices_for(group: str, file: Path | None = None) -> list[list[str]]:
    """Returns the words of each line that the back end has written for this job."""
    path = file or os.environ.get(contract.NOTICES_FILE)
    lines = [line.split() for line in records.last_lines(Path(path))] if path else []
    return [words[1:] for words in lines if words[:1] == [group]]


class TerminatedError(BaseException):
    """SIGTERM came while no program ran, so there is nothing to save."""


class Notices:
    def __init__(self, time_limit: int | None) -> None:
        self.warning: str | None = None
        """This says why the job is about to end, once that is known."""
        self.out_of_time = False
        self._deadline: float | None = None
        self._handover: float | None = None
        self.on_termination: Callable[[], object] = lambda: None
        self.is_deferring = False
        self._grace = float(os.environ.get(contract.GRACE_SECONDS) or 0)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._terminate)
        signal.signal(signal.SIGUSR1, self._warn)
        if time_limit and os.environ.get(contract.ENFORCE_TIME_LIMIT) == "1":
            signal.signal(signal.SIGALRM, self._terminate)
            signal.alarm(time_limit)

    def _warn(self, number: int, frame: object) -> None:
        self.warning = self.warning or _NEARLY_UP

    def read_file(self) -> None:
        for words in notices_for(os.environ.get(contract.GROUP, "")):
            if words[:1] == ["warned"]:
                self.warning = self.warning or _NEARLY_UP
                if self._handover is None and words[-1].isdigit():
                    end = int(words[-1])
                    self._handover = end - min(_HANDOVER_SECONDS, (end - time.time()) / 3)

    @property
    def limit_is_at_hand(self) -> bool:
        return self._handover is not None and time.time() >= self._handover

    def _terminate(self, number: int, frame: object) -> None:
        first = self._deadline is None
        self.out_of_time |= number == signal.SIGALRM
        grace = _TIME_LIMIT_GRACE_SECONDS if number == signal.SIGALRM else self._grace
        self._deadline = min(self._deadline or float("inf"), time.monotonic() + grace - _MARGIN_SECONDS)
        self.warning = (
            "reached its time limit" if self.out_of_time else f"was ended by {signal.Signals(number).name}"
        )
        self.on_termination()
        if first and not self.is_deferring:
            raise TerminatedError

    @property
    def terminated(self) -> bool:
        return self._deadline is not None

    @property
    def grace_is_over(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this block, a termination is only noted, and raises nothing."""
        self.is_deferring = True
        try:
            yield
        finally:
            self.is_deferring = False
