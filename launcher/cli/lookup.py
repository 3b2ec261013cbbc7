"""Finds the run that a verb's RUN argument means."""

import argparse

from launcher.cli.output import complain
from launcher.runs.run import Run, find_runs
from validations.errors import UsageError


def one_run(options: argparse.Namespace, *, changes_it: bool = False) -> Run:
    """A name can stand for several runs. To look, the newest will do; to act, the user must say which."""
    runs = find_runs(options.run, options.results_dir)
    if len(runs) > 1 and changes_it:
        folders = ", ".join(run.folder.name for run in runs[-10:])
        raise UsageError(f"{len(runs)} runs are named {options.run}. Give one of their folders: {folders}.")
    if len(runs) > 1:
        complain(f"{len(runs)} runs are named {options.run}; this is the newest, {runs[-1].folder.name}.")
    return runs[-1]
