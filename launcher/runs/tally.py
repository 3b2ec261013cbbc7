"""Says what stages have spent so far, how much of that was useful, and how long they still need."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.agent.records import SECONDS_LEFT, State
from launcher.agent.spending import spend_of
from launcher.runs.run import StageRecord
from validations.forecast import Forecast
from validations.types import format_duration

TALLY_COLUMNS = ("time", "cost", "useful", "left")


@dataclass(frozen=True)
class Tally:
    hours: float = 0.0
    """Nodes were held for this long. Stages that ran side by side each count."""
    dollars: float | None = 0.0
    """None means that a price is unknown."""
    useful_share: float | None = None
    """This share of the hours went into work that was kept."""
    hours_left: float | None = 0.0
    """None means that a stage which has work left gives no basis for an estimate."""

    @classmethod
    def sum(cls, parts: Iterable["Tally"]) -> "Tally":
        parts = list(parts)
        rated = [(part.hours, part.useful_share) for part in parts if part.useful_share is not None]
        hours = sum(hours for hours, _ in rated)
        return cls(
            sum(part.hours for part in parts),
            _sum_if_known([part.dollars for part in parts]),
            round(sum(hours * share for hours, share in rated) / hours, 3) if hours else None,
            _sum_if_known([part.hours_left for part in parts]),
        )

    @property
    def time_text(self) -> str:
        return hours_text(self.hours) if self.hours else "-"

    @property
    def cost_text(self) -> str:
        return f"${self.dollars:,.2f}" if self.dollars else "-"

    @property
    def useful_text(self) -> str:
        return "-" if self.useful_share is None else f"{self.useful_share:.0%}"

    @property
    def left_text(self) -> str:
        if self.hours_left is None:
            return "unknown"
        return hours_text(self.hours_left) if self.hours_left else "-"

    @property
    def cells(self) -> tuple[str, ...]:
        """Returns the texts for `TALLY_COLUMNS`."""
        return self.time_text, self.cost_text, self.useful_text, self.left_text

    def describe(self) -> str:
        """Returns a line such as `Spent: 2h5m, $115.31, 96% useful. Left: about 40m.`, or nothing if there is none."""
        parts = [self.time_text, self.cost_text]
        parts += [] if self.useful_share is None else [f"{self.useful_text} useful"]
        spent = [f"Spent: {', '.join(part for part in parts if part != '-')}."] if self.hours else []
        left = [f"Left: {'about ' if self.hours_left else ''}{self.left_text}."]
        return " ".join(spent + left if self.hours_left or (spent and self.hours_left is None) else spent)


def hours_text(hours: float) -> str:
    """Returns a duration in its two largest units."""
    seconds = hours * 3600
    unit = 3600 if seconds >= 86400 else 60 if seconds >= 3600 else 1
    return format_duration(max(1, round(seconds / unit)) * unit)


def tally_of(
    stage: StageRecord, state: State, record: Mapping[str, Any], metrics: Mapping[str, Any]
) -> Tally:
    """Returns the tally of one stage, from the agent's record and the newest figures."""
    attempts = record.get("attempts", [])
    timed = [attempt for attempt in attempts if attempt.get("started")]
    if attempts and not timed and record.get("started"):
        # Kubernetes may pass on a record with no times for its attempts.
        timed = [record]
    now = time.time() if state is State.RUNNING else _number(metrics.get("time")) or 0.0
    spend = spend_of(timed, stage.nodes, stage.dollars_per_hour, now)
    left = (
        0.0 if state is State.SUCCEEDED else _hours_left(stage.forecast or Forecast(), metrics, spend.hours)
    )
    return Tally(spend.hours, spend.dollars, _useful_share(attempts, state), left)


def _hours_left(forecast: Forecast, metrics: Mapping[str, Any], spent: float) -> float | None:
    """Goes by the stage's own pace, or else by the forecast. A forecast that has been outlived says nothing."""
    seconds, step, total = (_number(metrics.get(name)) for name in (SECONDS_LEFT, "step", "total_steps"))
    if seconds is not None:
        return seconds / 3600
    if not forecast.hours:
        return None
    if step and total and step < total:
        return forecast.hours.middle * (1 - step / total)
    return forecast.hours.middle - spent if spent < forecast.hours.middle else None


def _useful_share(attempts: Sequence[Mapping[str, Any]], state: State) -> float | None:
    now, useful, held = time.time(), 0.0, 0.0
    for attempt in attempts:
        if "useful" in attempt:
            useful, held = useful + attempt["useful"], held + attempt["ended"] - attempt["started"]
        elif state is State.RUNNING and "working" in attempt:
            useful, held = useful + now - attempt["working"], held + now - attempt["started"]
    return round(min(1.0, max(0.0, useful / held)), 3) if held > 0 else None


def _number(value: object) -> float | None:
    """Returns the value if it is a sane count. A script may log anything."""
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e11 else None


def _sum_if_known(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(value or 0.0 for value in values)
