"""The launcher from Python. Overrides are those of the command line, one string each.

Mistakes raise `UsageError` (a `ConfigError` lists its `faults`); a cluster that is away or refuses, `ClusterError`.
"""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path

from launcher.agent.records import State
from launcher.config.compose import Collection
from launcher.planning import preflight
from launcher.runs.run import Run, find_runs
from launcher.runs.status import RunStatus, StageStatus
from launcher.verbs import control, launching, resuming
from validations.errors import ClusterError, ConfigError, LauncherError, UsageError

__all__ = [
    "ClusterError",
    "ConfigError",
    "LauncherError",
    "Run",
    "RunStatus",
    "StageStatus",
    "State",
    "UsageError",
    "cancel",
    "dry_run",
    "find",
    "launch",
    "resume",
    "status",
    "submit",
    "wait",
]

Folder = str | os.PathLike[str]

_log = logging.getLogger("launcher")


def launch(
    *overrides: str,
    config_dirs: Sequence[Folder] = (),
    config_path: Folder | None = None,
    config_name: str = "config",
) -> Run:
    """Check, write and submit a run. It returns once the run is submitted, on `cluster=local` too."""
    collection = Collection(
        _absolute(config_path) if config_path else None, tuple(map(_absolute, config_dirs)), config_name
    )
    command = [
        "recipe-launcher",
        *overrides,
        *(f"--config-dir={folder}" for folder in collection.config_dirs),
    ]
    command += [f"--config-path={collection.config_path}"] if config_path else []
    command += [f"--config-name={config_name}"] if config_name != "config" else []
    return _sent(launching.write(launching.draft(overrides, collection), command))


def _sent(written: launching.Written) -> Run:
    for warning in written.warnings:
        _log.warning("%s", warning)
    if written.config.launch.dry_run:
        return written.run
    return control.submit(written.run, written.secrets, _log.info)


def dry_run(
    *overrides: str,
    config_dirs: Sequence[Folder] = (),
    config_path: Folder | None = None,
    config_name: str = "config",
) -> Run:
    """Check and write a run, and submit nothing."""
    return launch(
        *overrides, "dry_run=true", config_dirs=config_dirs, config_path=config_path, config_name=config_name
    )


def find(folder_or_name: Folder, results_dir: Folder = "results") -> Run:
    """Of several runs with one name, the newest."""
    return find_runs(os.fspath(folder_or_name), _absolute(results_dir))[-1]


def submit(run: Run) -> Run:
    """Submit what `dry_run` wrote. Secrets come from the environment."""
    for warning in preflight.before_submit([run]):
        _log.warning("%s", warning)
    return control.submit(run, None, _log.info)


def status(run: Run) -> RunStatus:
    return control.status(run)


def wait(run: Run, timeout: float | None = None) -> RunStatus:
    """Block until the run is over, however it ends. `TimeoutError`, after `timeout` seconds, leaves it going."""
    started = time.monotonic()
    for seen in control.watch(run):
        if timeout is not None and not seen.state.is_over and time.monotonic() - started >= timeout:
            raise TimeoutError(f"{run.folder.name} is still {seen.state} after {timeout:g} seconds.")
    return seen


def cancel(run: Run, *, now: bool = False) -> RunStatus:
    """End all of its jobs. A running stage takes a last checkpoint first, unless `now`. What has finished stays."""
    return control.cancel(run, now)


def resume(run: Run, *overrides: str) -> Run:
    """Submit again the stages that did not succeed. They go on from their checkpoints."""
    with resuming.alone(run):
        written = resuming.reopen(run, overrides, ["recipe-launcher", "resume", str(run.folder), *overrides])
        return _sent(written) if written else run


def _absolute(folder: Folder) -> Path:
    return Path(folder).expanduser().absolute()
