"""The launcher from Python: the command line's verbs, on runs and on sweeps. docs/python.md is its reference.

Overrides are those of the command line, one string each. A mistake raises `UsageError` (a `ConfigError` lists its
`faults`), and a cluster that is unreachable or refuses raises `ClusterError`.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from launcher.agent.records import State
from launcher.config.compose import Collection
from launcher.config.results_folder import results_folder
from launcher.planning import preflight
from launcher.runs.run import Run, find_runs
from launcher.runs.status import RunStatus, StageStatus
from launcher.runs.sweep import Point, RunOrSweep, Sweep, SweepStatus, find_sweeps
from launcher.verbs import cleaning, control, launching, resuming, sweep_resuming
from launcher.verbs.cleaning import Cleaning
from launcher.verbs.comparing import Compared, compare
from launcher.verbs.control import cancel, fetch, status, wait
from launcher.verbs.logs import LogLine, logs
from launcher.verbs.sweep_writing import write_sweep
from validations.errors import ClusterError, ConfigError, LauncherError, UsageError

__all__ = [
    "Cleaning",
    "ClusterError",
    "Compared",
    "ConfigError",
    "LauncherError",
    "LogLine",
    "Point",
    "Run",
    "RunStatus",
    "StageStatus",
    "State",
    "Sweep",
    "SweepStatus",
    "UsageError",
    "cancel",
    "clean",
    "compare",
    "dry_run",
    "fetch",
    "find",
    "find_sweep",
    "launch",
    "launch_sweep",
    "logs",
    "report",
    "rerun",
    "resume",
    "status",
    "submit",
    "wait",
]

StrPath = str | os.PathLike[str]

_PROGRAM = "recipe-launcher"
_log = logging.getLogger("launcher")


def launch(
    *overrides: str,
    config_dirs: Sequence[StrPath] = (),
    config_path: StrPath | None = None,
    config_name: str = "config",
) -> Run:
    """Checks, writes and submits a run. It returns once the run is submitted, on `cluster=local` too."""
    collection = _collection(config_dirs, config_path, config_name)
    command = [_PROGRAM, *overrides, *collection.flags()]
    return _submit_written(launching.write(launching.draft(overrides, collection), command))


def launch_sweep(
    *overrides: str,
    config_dirs: Sequence[StrPath] = (),
    config_path: StrPath | None = None,
    config_name: str = "config",
) -> Sweep:
    """Launches a run for each point of a grid, as `-m` does. It returns once the last point is submitted."""
    collection = _collection(config_dirs, config_path, config_name)
    return _submit_written(
        write_sweep(overrides, collection, [_PROGRAM], ["-m", *overrides, *collection.flags()])
    )


def dry_run(
    *overrides: str,
    config_dirs: Sequence[StrPath] = (),
    config_path: StrPath | None = None,
    config_name: str = "config",
) -> Run:
    """Checks and writes a run, and submits nothing."""
    return launch(
        *overrides, "dry_run=true", config_dirs=config_dirs, config_path=config_path, config_name=config_name
    )


def find(folder_or_name: StrPath, results_dir: StrPath | None = None) -> Run:
    """Returns the run in a folder, or the newest run of that name."""
    return find_runs(os.fspath(folder_or_name), _absolute(results_dir or results_folder()))[-1]


def find_sweep(folder_or_name: StrPath, results_dir: StrPath | None = None) -> Sweep:
    """Returns the sweep in a folder, or the newest sweep of that name."""
    results_dir = results_dir or results_folder()
    found = find_sweeps(os.fspath(folder_or_name), _absolute(results_dir))
    if not found:
        raise UsageError(
            f"{folder_or_name} is neither a sweep's folder nor the name of one in {results_dir}."
        )
    return Sweep.open(max(found, key=found.__getitem__))


def submit(run: RunOrSweep) -> RunOrSweep:
    """Submits the run or sweep that a dry run wrote. Secrets come from the environment."""
    for warning in preflight.before_submit(run.runs):
        _log.warning(warning)
    return control.submit(run, None, _log.info)


def resume(run: RunOrSweep, *overrides: str) -> RunOrSweep:
    """Submits again the stages that did not succeed. They go on from their checkpoints."""
    with resuming.lock(run, overrides):
        written = sweep_resuming.reopen_either(
            run, overrides, [_PROGRAM, "resume", str(run.folder), *overrides]
        )
        return _submit_written(written) if written else run


def rerun(run: Run | Sweep, *overrides: str) -> Run:
    """Launches a new run with these changes, and reuses the stages that they leave as they were."""
    command = [_PROGRAM, "rerun", str(run.folder), *overrides]
    return _submit_written(launching.write(launching.draft_rerun(run, overrides), command))


def report(run: Run | Sweep | Sequence[Run | Sweep], output: StrPath | None = None) -> Path:
    """Writes one HTML page about a run or a sweep, or one that overlays a list of them, and returns its path."""
    from launcher.report.writing import write_comparison, write_report

    file = Path(output) if output else None
    if isinstance(run, Run | Sweep):
        return write_report(run, file, "api.fetch(run)", _log.warning)
    if not run:
        raise UsageError("report was given an empty list. Give it a run or a sweep.")
    return write_comparison(run, file, "api.fetch(run)", _log.warning)


def clean(*runs: Run | Sweep, checkpoints: bool = False, dry_run: bool = False) -> Cleaning:
    """Frees what finished runs no longer need, without asking. Returns what was deleted, and what was kept and why."""
    found = cleaning.survey(runs, checkpoints)
    if not dry_run:
        cleaning.carry_out(found)
    return found


def _submit_written(written: launching.Written[RunOrSweep]) -> RunOrSweep:
    for warning in written.warnings:
        _log.warning(warning)
    if written.settings.dry_run or not any(plan.to_run for plan in written.plans):
        return written.target
    return control.submit(written.target, written.secrets, _log.info)


def _collection(config_dirs: Sequence[StrPath], config_path: StrPath | None, config_name: str) -> Collection:
    path = _absolute(config_path) if config_path else None
    return Collection(path, tuple(map(_absolute, config_dirs)), config_name)


def _absolute(folder: StrPath) -> Path:
    return Path(folder).expanduser().absolute()
