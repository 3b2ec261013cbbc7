"""Finds the run that a verb's RUN argument means."""

import argparse
from pathlib import Path

from launcher.cli.output import echo_stderr
from launcher.runs.run import Run, find_runs, list_runs, submitted_among
from launcher.runs.sweep import Sweep, find_sweeps
from validations.errors import UsageError


def has_run(results_dir: Path, name: str | None) -> bool:
    """Returns whether the folder has a run or sweep of this name, or any run if there is no name."""
    if name is None:
        return bool(list_runs(results_dir))
    try:
        return bool(find_sweeps(name, results_dir) or find_runs(name, results_dir))
    except UsageError:
        return False


def find_target(
    options: argparse.Namespace, *, changes_it: bool = False, builds_on_it: bool = False
) -> Run | Sweep:
    """Returns the run or sweep. A name that several have means the newest, unless the verb would change it.

    A sweep's points have its name too, and do not count.
    """
    sweeps = find_sweeps(options.run, options.results_dir)
    try:
        runs = find_runs(options.run, options.results_dir)
    except UsageError:
        if not sweeps:
            raise
        runs = []
    runs = submitted_among(runs) if builds_on_it else runs
    lone = {run.folder: run.record.created for run in runs if not (sweeps and run.record.sweep)}
    folders = sorted(found := sweeps | lone, key=found.__getitem__)
    if len(folders) > 1 and changes_it:
        names = ", ".join(folder.name for folder in folders[-10:])
        raise UsageError(f"{len(folders)} runs are named {options.run}. Give one of their folders: {names}.")
    if len(folders) > 1:
        echo_stderr(f"{len(folders)} runs are named {options.run}; this is the newest, {folders[-1].name}.")
    return Sweep.open(folders[-1]) if folders[-1] in sweeps else Run.open(folders[-1])
