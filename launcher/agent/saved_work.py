"""What a stage has saved so far, as seen from outside its program."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.agent import checkpoints

_MOST_BYTES_TO_VERIFY = 2 << 30
"""One process reads them while all nodes wait. Of a larger checkpoint, only the sizes are compared."""


def resume_point(root: Path, warn: Callable[[str], object]) -> Path | None:
    """The newest checkpoint that is sealed and whole, or that transformers' Trainer has finished."""
    for folder in reversed(checkpoints.numbered(root)):
        if not (folder / checkpoints.MANIFEST).exists():
            if _finished_by_trainer(folder):
                return folder
            continue
        size = sum(entry.bytes for entry in (checkpoints.read_manifest(folder) or {}).values())
        problem = checkpoints.damage(folder, checksums=size <= _MOST_BYTES_TO_VERIFY)
        if problem is None:
            return folder
        warn(f"{folder} is damaged and is passed over: {problem}")
    return None


def _finished_by_trainer(folder: Path) -> bool:
    # Trainer writes its state last. Our own checkpoints have that file too, from the start, beside state.json.
    if (folder / "state.json").exists() or (folder / "checkpoint-is-incomplete.txt").exists():
        return False
    with suppress(OSError, ValueError):
        return bool(json.loads((folder / "trainer_state.json").read_bytes()))
    return False


def newest_step(root: Path) -> int | None:
    """Reads only names. A script that seals nothing is taken at its word."""
    folders = checkpoints.numbered(root)
    sealed = [folder for folder in folders if (folder / checkpoints.MANIFEST).exists()]
    return checkpoints.step_of((sealed or folders)[-1]) if folders else None


def last_written(root: Path) -> float:
    """When any file of a checkpoint was, by the file system's clock; 0 if never."""
    times = [0.0]
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            with suppress(OSError):
                times.append(os.stat(os.path.join(folder, name)).st_mtime)
    return max(times)
