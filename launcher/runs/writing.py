"""Writes a rendered run to a new folder."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from launcher.runs.run import RECORD_FILE, Run
from launcher.runs.snapshot import RUNTIME_FILE, Snapshot, runtime_archive
from validations.errors import ConfigError, Fault


def write_run(folder: Path, files: Mapping[str, str], snapshots: Mapping[str, Snapshot]) -> Run:
    """Raises FileExistsError if the folder is taken. `snapshots` are by stage."""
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
        (folder / RUNTIME_FILE).write_bytes(runtime_archive())
        for stage, snapshot in snapshots.items():
            (folder / stage).mkdir()
            snapshot.copy_to(folder / stage / "code")
        # The record comes last: a folder that has one is whole.
        for name in sorted(files, key=lambda name: name == RECORD_FILE):
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(files[name], encoding="utf-8", errors="surrogateescape")
            if files[name].startswith("#!"):
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)
        run = Run.open(folder)
        for stage in run.stage_names:
            (folder / stage / "logs").mkdir()
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise _unwritable(folder, error) from error
    return run


def _unwritable(folder: Path, error: OSError) -> ConfigError:
    cure = "Choose a folder that you can write to, on a disk with room"
    return ConfigError(
        [Fault("base_results_dir", f"the run cannot be written: {error}", cure, str(folder.parent))]
    )
