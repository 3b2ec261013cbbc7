"""Says which stages of a run may start. Every back end that does not hand the edges to a scheduler asks here."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Turns:
    ready: list[str]
    skipped: dict[str, str]
    """Maps each stage that must not start to the stage whose failure that is due to."""


def next_turns(
    edges: Mapping[str, Sequence[str]], begun: Collection[str], succeeded: Mapping[str, bool], dependency: str
) -> Turns:
    """Returns the stages that may start now, and those that never will.

    `edges` gives each stage, in the plan's order, all that it depends on. One that is not itself in `edges` is
    done already. `succeeded` has the stages that have ended, and `begun` those that must not be started again.
    """
    ready, skipped = [], {}
    for stage, earlier in edges.items():
        if stage in begun or stage in succeeded:
            continue
        awaited = [name for name in earlier if name in edges]
        failed = [name for name in awaited if succeeded.get(name) is False]
        if failed and dependency == "afterok":
            skipped[stage] = failed[0]
        elif all(name in succeeded for name in awaited):
            ready.append(stage)
    return Turns(ready, skipped)


def direct_edges(edges: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Returns `edges` without those that others imply, and without those to stages that are done already."""
    awaited = {stage: [name for name in earlier if name in edges] for stage, earlier in edges.items()}
    return {
        stage: [name for name in own if not any(name in awaited[other] for other in own)]
        for stage, own in awaited.items()
    }


def beside(edges: Mapping[str, Sequence[str]], stage: str) -> list[str]:
    """Returns the stages that may run at the same time as this one: neither waits for the other."""
    return [
        name for name, own in edges.items() if name != stage and name not in edges[stage] and stage not in own
    ]
