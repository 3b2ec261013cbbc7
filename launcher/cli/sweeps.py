"""What the verbs do with a sweep."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import TextIO

from launcher.agent.records import State
from launcher.cli.interrupts import cancelling_on_interrupt
from launcher.cli.live_view import News
from launcher.cli.output import command_for, complain, print_json, say, table
from launcher.cli.status_view import figures
from launcher.clusters.registry import cluster_of
from launcher.runs.headline import REWARDS, rank
from launcher.runs.remarks import summarised
from launcher.runs.status import RunStatus
from launcher.runs.sweep import Point, Sweep
from launcher.verbs import sweep_control as control
from launcher.verbs.control import fetch as fetch_run
from launcher.verbs.sweep_control import SweepStatus
from validations.errors import ClusterError, UsageError


def header_of(sweep: Sweep) -> tuple[str, ...]:
    return ("run", *sweep.points[0].overrides)


def cells_of(point: Point) -> tuple[str, ...]:
    return (point.run.folder.name, *point.overrides.values())


def print_records(sweep: Sweep) -> None:
    """A line for each point."""
    more = {"sweep_dir": str(sweep.folder), "shared_run_dir": sweep.shared and str(sweep.shared.folder)}
    for point in sweep.points:
        print_json(point.run.with_job_ids().summary() | more | {"overrides": point.overrides})


def submit(sweep: Sweep, secrets: Mapping[str, str], as_json: bool) -> int:
    file = sys.stderr if as_json else sys.stdout
    in_foreground = cluster_of(sweep.runs[0]).single_machine
    with cancelling_on_interrupt(sweep.folder, partial(control.cancel, sweep), in_foreground):
        control.submit(sweep, secrets, lambda text: say(text, file))
        if as_json:
            print_records(sweep)
        if not in_foreground:
            say(
                f"Submitted {len(sweep.points)} points.\nTo see how it goes: {command_for('status', sweep.folder)}",
                file,
            )
            return 0
        ended = _follow(sweep, file)
    say(_describe_status(sweep, ended), file)
    return int(ended.state is not State.SUCCEEDED)


def _follow(sweep: Sweep, file: TextIO) -> SweepStatus:
    said, news = "", News(sweep.runs)
    for seen in control.watch(sweep):
        for line in summarised(map(news.warnings, seen.runs)):
            complain(line)
        if _counts(seen) != said:
            say(said := _counts(seen), file)
    return seen


def _counts(seen: SweepStatus) -> str:
    counts = Counter(point.state for point in seen.points)
    return ", ".join(f"{counts[state]} {state}" for state in State if counts[state])


def _news(seen: RunStatus) -> str:
    """Of the first stage that has not succeeded; else of the last that earned a reward; else of the last."""
    unfinished = [stage for stage in seen.stages if stage.state is not State.SUCCEEDED]
    rewarded = [
        stage
        for stage in seen.stages
        if any(rank(name, stage.metrics) < len(REWARDS) for name in stage.metrics)
    ]
    stage = unfinished[0] if unfinished else (rewarded or seen.stages)[-1]
    return ": ".join(filter(None, [stage.name, stage.reason or figures(stage.metrics)]))


def _describe_status(sweep: Sweep, seen: SweepStatus) -> str:
    rows = [
        (*cells_of(p), status.state, _news(status))
        for p, status in zip(sweep.points, seen.points, strict=True)
    ]
    if sweep.shared and seen.shared:
        blanks = ["-"] * len(sweep.points[0].overrides)
        rows.insert(0, (sweep.shared.folder.name, *blanks, seen.shared.state, _news(seen.shared)))
    blocks = [
        [table((*header_of(sweep), "state", ""), rows)],
        summarised(status.data_lines(run) for run, status in zip(sweep.runs, seen.runs, strict=True)),
        [f"warning: {line}" for line in summarised(status.warning_lines() for status in seen.runs)],
        [f"{sweep.folder.name}: {seen.state} ({_counts(seen)})"],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _print_status(sweep: Sweep, seen: SweepStatus, as_json: bool) -> None:
    if not as_json:
        say(_describe_status(sweep, seen))
        return
    points = [
        asdict(status) | {"run_dir": str(point.run.folder), "overrides": point.overrides}
        for point, status in zip(sweep.points, seen.points, strict=True)
    ]
    shared = sweep.shared and seen.shared and asdict(seen.shared) | {"run_dir": str(sweep.shared.folder)}
    where = {"name": sweep.name, "sweep_dir": str(sweep.folder)}
    print_json({"state": seen.state, **where, "shared": shared, "points": points})


def wait(sweep: Sweep, as_json: bool) -> int:
    ended = _follow(sweep, sys.stderr if as_json else sys.stdout)
    _print_status(sweep, ended, as_json)
    return int(ended.state is not State.SUCCEEDED)


def status(sweep: Sweep, as_json: bool) -> int:
    _print_status(sweep, control.status(sweep), as_json)
    return 0


def cancel(sweep: Sweep, as_json: bool, now: bool = False) -> int:
    _print_status(sweep, control.cancel(sweep, now), as_json)
    return 0


def fetch(sweep: Sweep, stage: str | None, as_json: bool) -> int:
    wanted = [(run, [name for name in run.stage_names if stage in (None, name)]) for run in sweep.runs]
    folders = [str(run.folder) for run, stages in wanted if stages]
    if not folders:
        raise UsageError(f"no run of {sweep.folder.name} has a stage {stage}.")
    sent = [(run, stages) for run, stages in wanted if stages and run.job_ids()]
    failures = []
    for run, stages in sent:
        try:
            fetch_run(run, stages)
        except ClusterError as error:
            failures.append(f"{run.folder.name}: {error}")
            # One point must not hold up the others, but a cluster that is away would fail each, and slowly.
            if len(failures) == 1:
                control.status(sweep)
    if failures:
        raise ClusterError(f"{len(failures)} of {len(sent)} runs were not fetched, first {failures[0]}")
    if as_json:
        print_json({"sweep_dir": str(sweep.folder), "run_dirs": folders})
    else:
        say("\n".join(folders))
    return 0
