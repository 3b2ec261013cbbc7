"""Finds the run that a verb's RUN argument means."""

import argparse

from launcher.cli.output import complain
from launcher.runs.run import Run, find_runs
from launcher.runs.sweep import Sweep, find_sweeps
from validations.errors import UsageError


def one_run(options: argparse.Namespace, *, changes_it: bool = False) -> Run:
    """A name can stand for several runs. To look, the newest will do; to act, the user must say which."""
    found = run_or_sweep(options, changes_it=changes_it)
    if isinstance(found, Sweep):
        raise UsageError(
            f"{options.run} is a sweep, and this verb takes one of its runs. `status` lists them."
        )
    return found


def run_or_sweep(options: argparse.Namespace, *, changes_it: bool = False) -> Run | Sweep:
    """A name that a sweep has, like its runs, means the sweep, unless a lone run of that name is newer."""
    sweeps = find_sweeps(options.run, options.results_dir)
    try:
        runs = find_runs(options.run, options.results_dir)
    except UsageError:
        if not sweeps:
            raise
        runs = []
    lone = {run.folder: run.record.created for run in runs if not (sweeps and run.record.sweep)}
    folders = sorted(found := sweeps | lone, key=found.__getitem__)
    if len(folders) > 1 and changes_it:
        names = ", ".join(folder.name for folder in folders[-10:])
        raise UsageError(f"{len(folders)} runs are named {options.run}. Give one of their folders: {names}.")
    if len(folders) > 1:
        complain(f"{len(folders)} runs are named {options.run}; this is the newest, {folders[-1].name}.")
    return Sweep.open(folders[-1]) if folders[-1] in sweeps else Run.open(folders[-1])
