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

    An attempt's own `nodes` count before the planned `nodes`, and the price is that of one node.
    """
    total = Spend()
    for attempt in attempts:
        hours = max(0.0, (attempt.get("ended") or now) - attempt["started"]) / 3600
        node_hours = hours * attempt.get("nodes", nodes)
        total += Spend(hours, None if dollars_per_hour is None else node_hours * dollars_per_hour)
    return total
