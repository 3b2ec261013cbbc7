"""Reopens the runs of a sweep that have work left, all or none. They are then submitted one by one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from launcher.agent import records
from launcher.plan import Cohort
from launcher.runs.run import Run
from launcher.runs.sweep import RESUMED_FILE, Sweep
from launcher.verbs import resuming
from launcher.verbs.launching import Written


def reopen_either(
    target: Run | Sweep, arguments: Sequence[str], command: Sequence[str]
) -> Written[Any] | None:
    if isinstance(target, Sweep):
        return reopen(target, arguments, command)
    return resuming.reopen(target, arguments, command)


def reopen(sweep: Sweep, arguments: Sequence[str], command: Sequence[str]) -> Written[Sweep] | None:
    """Makes the sweep ready for `submit`, or returns None if every run has succeeded. A refusal changes nothing."""
    sweep = Sweep.open(sweep.folder)
    ended = [resuming.Ended.of(run) for run in sweep.runs]
    if not (unfinished := [each for each in ended if each.has_work_left]):
        return None
    planned = [(each, *resuming.plan_again(each, arguments)) for each in unfinished]
    spent = resuming.spent_by(sweep.runs, ended, [plan for _, _, plan in planned])
    # The sum grows with every resume, of the sweep or of a point, so this name is a new one.
    rounds = sum(records.round_of(run.folder / name) for run in sweep.runs for name in run.stage_names)
    cohort = Cohort(f"resumed-{rounds}", sum(each.run != sweep.shared for each in unfinished))
    rewrites = [
        resuming.prepare(
            each,
            config,
            replace(plan, cohort=replace(cohort, is_point=each.run != sweep.shared)),
            arguments,
            command,
            spent,
        )
        for each, config, plan in planned
    ]
    first = rewrites[0].config
    if not first.launch.dry_run:
        (sweep.folder / RESUMED_FILE).touch()
        for rewrite in rewrites:
            rewrite.carry_out()
    return Written(Sweep.open(sweep.folder), [each.plan for each in rewrites], first.launch, first.secrets())
