"""What the outside world tells an agent: signals, and the time limit where no scheduler keeps it."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.agent import contract

_TIME_LIMIT_GRACE_SECONDS = 60
_MARGIN_SECONDS = 5


class TerminatedError(BaseException):
    """SIGTERM came while no program ran, so there is nothing to save."""


class Notices:
    def __init__(self, time_limit: int | None) -> None:
        self.warning: str | None = None
        """Why the job is about to end, once that is known."""
        self.out_of_time = False
        self._deadline: float | None = None
        self._deferring = False
        self._grace = float(os.environ.get(contract.GRACE_SECONDS) or 0)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._terminate)
        signal.signal(signal.SIGUSR1, self._warn)
        if time_limit and os.environ.get(contract.ENFORCE_TIME_LIMIT) == "1":
            signal.signal(signal.SIGALRM, self._terminate)
            signal.alarm(time_limit)

    def _warn(self, number: int, frame: object) -> None:
        self.warning = self.warning or "was warned that its time is nearly up"

    def _terminate(self, number: int, frame: object) -> None:
        first = self._deadline is None
        self.out_of_time |= number == signal.SIGALRM
        grace = _TIME_LIMIT_GRACE_SECONDS if number == signal.SIGALRM else self._grace
        self._deadline = min(self._deadline or float("inf"), time.monotonic() + grace - _MARGIN_SECONDS)
        self.warning = (
            "reached its time limit" if self.out_of_time else f"was ended by {signal.Signals(number).name}"
        )
        if first and not self._deferring:
            raise TerminatedError

    @property
    def terminated(self) -> bool:
        return self._deadline is not None

    @property
    def grace_is_over(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this, a termination is only noted."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
