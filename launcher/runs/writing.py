"""Writes a rendered run to a new folder."""

import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from launcher.agent import adoption, records
from launcher.agent.contract import RUNTIME_FILE
from launcher.agent.privacy import PrivacyError
from launcher.plan import Plan
from launcher.runs.run import Run
from launcher.runs.runtime import runtime_archive
from launcher.runs.snapshot import Snapshot
from launcher.runs.sources import closed, readers_for
from validations.errors import ConfigError, Fault


def write_run(
    plan: Plan,
    files: Mapping[str, str],
    snapshots: Mapping[str, Snapshot],
    runtime_from: Path | None,
    shares_files: bool,
) -> Run:
    """Writes the run, or raises FileExistsError if its folder is taken.

    `snapshots` holds the code by stage. `runtime_from` is another run's folder, whose runtime is linked.
    """
    folder = plan.run_dir
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from error
    try:
        folder.mkdir()
    except FileExistsError:
        raise
    except OSError as error:
        raise _unwritable(folder, error) from error
    try:
        with closed(folder, readers_for([plan])):
            _write_runtime(folder, runtime_from)
            for stage, snapshot in snapshots.items():
                (folder / stage).mkdir()
                snapshot.copy_to(folder / stage / "code")
            write_files(folder, files)
            run = Run.open(folder)
            for stage in run.stage_names:
                (folder / stage / "logs").mkdir()
        _take_from_other_runs(plan, shares_files)
    except PrivacyError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise ConfigError([Fault("base_results_dir", str(error), value=str(folder.parent))]) from error
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise _unwritable(folder, error) from error
    return run


def _take_from_other_runs(plan: Plan, shares_files: bool) -> None:
    """Takes what can be taken now. A job takes what lies on the cluster's own disk, or is not finished yet."""
    folder = plan.run_dir
    for stage, outcome in plan.outcomes.items():
        records.write_record(folder / stage, outcome)
    if plan.commits_from:
        adoption.take_commits(plan.commits_from, folder)
    if shares_files:
        taken = {name: one.saved() for name, one in plan.taken.items()}
        adoption.take_all(folder, taken, partial(_warn, folder / plan.jobs[-1].name))


def _warn(stage_dir: Path, text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
    records.add_warning(stage_dir, text)


def write_files(folder: Path, files: Mapping[str, str]) -> None:
    """Writes the files in order. The record is rendered last, so a folder that has one is whole."""
    for parent in sorted({os.path.dirname(name) for name in files} - {""}):
        os.makedirs(f"{folder}/{parent}", exist_ok=True)
    for name, text in files.items():
        mode = mode_of(text)
        with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(text.encode(errors="surrogateescape"))


def mode_of(text: str) -> int:
    """Returns the mode for a file with this text: a script is executable. The umask still applies."""
    return 0o777 if text.startswith("#!") else 0o666


def _write_runtime(folder: Path, runtime_from: Path | None) -> None:
    if runtime_from:
        with suppress(OSError):  # not every file system has hard links
            return os.link(runtime_from / RUNTIME_FILE, folder / RUNTIME_FILE)
    (folder / RUNTIME_FILE).write_bytes(runtime_archive())
    return None


def _unwritable(folder: Path, error: OSError) -> ConfigError:
    cure = "Choose a folder that you can write to, on a disk with room"
    return ConfigError(
        [Fault("base_results_dir", f"the run cannot be written: {error}", cure, str(folder.parent))]
    )
