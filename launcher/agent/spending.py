"""Adds up the time for which a stage has held its nodes, and what that has cost."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spend:
    hours: float = 0.0
    """This is the time for which nodes were held, however many. Time in a queue is left out."""
    dollars: float | None = 0.0
    """None means that a price is unknown."""

    def __add__(self, other: Spend) -> Spend:
        is_known = self.dollars is not None and other.dollars is not None
        return Spend(
            self.hours + other.hours, (self.dollars or 0) + (other.dollars or 0) if is_known else None
        )


def spend_of(
    attempts: Iterable[Mapping[str, Any]], nodes: int, dollars_per_hour: float | None, now: float
) -> Spend:
    """Returns what a record's attempts have spent. One that has not ended counts until `now`.

    An attempt's `prepared` is the seconds for which its job held the nodes before it. Its own `nodes` and
    `dollars_per_hour` count before the planned ones, which a resume may have changed. The price is that of one node.
    """
    total = Spend()
    # Kubernetes may have cut an attempt's times from a long record.
    for attempt in (attempt for attempt in attempts if attempt.get("started")):
        seconds = max(0.0, (attempt.get("ended") or now) - attempt["started"]) + attempt.get("prepared", 0)
        hours, price = seconds / 3600, attempt.get("dollars_per_hour", dollars_per_hour)
        total += Spend(hours, None if price is None else hours * attempt.get("nodes", nodes) * price)
    return total


def used_up(limits: Mapping[str, Any], spent: Spend) -> dict[str, float]:
    """Returns what has been spent of each limit that is met. `limits` may have `hours` and `dollars`."""
    amounts = {"hours": spent.hours, "dollars": spent.dollars or 0.0}
    return {unit: amount for unit, amount in amounts.items() if limits.get(unit) and amount >= limits[unit]}
