"""Says when the clock asks for a checkpoint: after a set time, or after the time that wastes least."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.agent import records
from launcher.workloads.stage_run import StageRun

DEVICE_SECONDS_TO_A_FAULT = 54 * 86400 * 16384 / 419
"""Llama 3's training met 419 faults in 54 days on 16,384 GPUs."""
_MOST_SECONDS_TO_A_FAULT = 86400
"""A small job meets other faults than its devices'."""
FIRST_COST = 1.0
"""Until an attempt has taken a checkpoint, one is taken to hold training up for so many seconds."""
_MOST_SHARE, _LONGEST = 0.1, 2 * 3600


def best_interval(cost: float, devices: int, faults: int, seconds: float) -> float:
    """Returns Young's interval for a checkpoint that costs `cost`, in a job that met `faults` within `seconds`."""
    to_a_fault = min(DEVICE_SECONDS_TO_A_FAULT / devices, _MOST_SECONDS_TO_A_FAULT)
    if faults:
        to_a_fault = min(to_a_fault, seconds / faults)
    return max(min(math.sqrt(2 * cost * to_a_fault), _LONGEST), cost / _MOST_SHARE)


@dataclass
class CheckpointClock:
    """Only rank 0's counts, since the record of the attempts is on its node."""

    run: StageRun[Any]
    devices: int
    _cost: float = FIRST_COST
    _began: float = field(default_factory=time.monotonic)
    _saved_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self._setting = self.run.settings.exp_manager.checkpoint_callback_params.train_time_interval
        record = records.read_record(self.run.folder) if self._setting == "auto" else None
        ended: Sequence[Mapping[str, Any]] = [a for a in (record or {}).get("attempts", ()) if "ended" in a]
        self._faults = sum(attempt["outcome"] in ("failed", "lost") for attempt in ended)
        self._earlier = sum(attempt["ended"] - attempt["started"] for attempt in ended)

    @property
    def interval(self) -> float:
        if self._setting != "auto":
            return float(self._setting or math.inf)
        seconds = self._earlier + time.monotonic() - self._began
        return best_interval(self._cost, self.devices, self._faults, seconds)

    @property
    def is_late(self) -> bool:
        return time.monotonic() - self._saved_at >= self.interval

    def note_checkpoint(self, cost: float) -> str | None:
        """Notes a checkpoint that held training up for `cost` seconds. Under `auto`, returns a line for the log."""
        self._cost, self._saved_at = cost, time.monotonic()
        if self._setting != "auto":
            return None
        return (
            f"the checkpoint held training up for {cost:.2g} s, and the faults so far are {self._faults}, "
            f"so the next is due in {self.interval:,.0f} s"
        )
