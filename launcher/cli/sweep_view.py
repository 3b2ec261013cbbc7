"""Describes the status of a sweep, in words or as JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from launcher.agent.records import State
from launcher.cli.output import echo, print_json, table
from launcher.cli.status_view import as_data, figures
from launcher.runs.headline import REWARDS, rank
from launcher.runs.remarks import summarised
from launcher.runs.status import RunStatus, state_of
from launcher.runs.sweep import REMOVED, Sweep, SweepStatus


def print_sweep_status(sweep: Sweep, statuses: Sequence[RunStatus], as_json: bool) -> None:
    if not as_json:
        echo(describe_sweep(sweep, statuses))
        return
    runs = [as_data(s) | {"run_dir": str(run.folder)} for run, s in zip(sweep.runs, statuses, strict=True)]
    shared = runs.pop(0) if sweep.shared else None
    points = [run | {"overrides": point.overrides} for run, point in zip(runs, sweep.points, strict=True)]
    for run in sweep.removed:
        gone: dict[str, Any] = {"state": REMOVED, "stages": [], "run_dir": str(run.folder)}
        if run.place is None:
            shared = gone
        else:
            points.insert(run.place, gone | {"overrides": run.overrides})
    where = {"name": sweep.name, "sweep_dir": str(sweep.folder)}
    tally = asdict(SweepStatus.of(sweep, statuses).tally)
    print_json({"state": state_of(statuses), **where, **tally, "shared": shared, "points": points})


def describe_sweep(sweep: Sweep, statuses: Sequence[RunStatus]) -> str:
    keys = list(sweep.points[0].overrides)
    values = {point.run.folder: point.overrides.values() for point in sweep.points}
    pairs, blank = list(zip(sweep.runs, statuses, strict=True)), ["-"] * len(keys)
    rows = [(run.folder.name, *values.get(run.folder, blank), s.state, _headline(s)) for run, s in pairs]
    rows += [(run.folder.name, *(run.overrides.values() or blank), REMOVED, "") for run in sweep.removed]
    blocks = [
        [table(("run", *keys, "state", ""), rows)],
        summarised(status.data_lines(run) for run, status in pairs),
        summarised(status.event_lines() for status in statuses),
        [*filter(None, [SweepStatus.of(sweep, statuses).tally.describe()])],
        [f"warning: {line}" for line in summarised(status.warning_lines() for status in statuses)],
        [f"{sweep.folder.name}: {state_of(statuses)} ({count_states(sweep, statuses)})"],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def count_states(sweep: Sweep, statuses: Sequence[RunStatus]) -> str:
    """Returns how many points are in each state, such as `2 running, 1 failed`."""
    counts = Counter[str](point.state for point in SweepStatus.of(sweep, statuses).points)
    counts[REMOVED] = sum(run.place is not None for run in sweep.removed)
    return ", ".join(f"{counts[state]} {state}" for state in (*State, REMOVED) if counts[state])


def _headline(status: RunStatus) -> str:
    """Describes the first stage that has not succeeded, or else the last with a reward, or else the last."""
    unfinished = [stage for stage in status.stages if stage.state is not State.SUCCEEDED]
    rewarded = [s for s in status.stages if any(rank(name, s.metrics) < len(REWARDS) for name in s.metrics)]
    stage = unfinished[0] if unfinished else (rewarded or status.stages)[-1]
    return ": ".join(filter(None, [stage.name, stage.reason or figures(stage.metrics)]))
