"""Finds what a stage has saved so far, from outside its program."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent import checkpoints, contract

_LARGE_BYTES = 2 << 30


def resume_point(root: Path, warn: Callable[[str], object], *, sees_all_nodes: bool = True) -> Path | None:
    """Returns the newest checkpoint that is sealed and whole, or that transformers' Trainer has finished.

    Raises CheckpointError where going on would lose saved work.
    """
    finished = filter(_is_finished, checkpoints.candidates(root))
    if sees_all_nodes:
        return checkpoints.first_whole(finished, _problem, warn)
    # Each node lacks the others' pieces, so only the program, which gathers them, can tell what is damaged.
    return next((folder for folder in finished if _problem(folder) is None), None)


def resume_point_of(
    stage_dir: Path, attempts: Sequence[Mapping[str, Any]], warn: Callable[[str], object]
) -> Path | None:
    """Returns a stage's `resume_point`, and warns if the checkpoints of its earlier attempts are gone."""
    root, is_shared = stage_dir / "checkpoints", os.environ.get(contract.SHARED_STORAGE) != "0"
    found = resume_point(root, warn, sees_all_nodes=is_shared)
    had = attempts[-1].get("checkpoint") if attempts else None
    if had is not None and is_shared and newest_step(root) is None:
        warn(f"checkpoint-{had} is gone from {root}, so the stage starts from step 0")
    return found


def _problem(folder: Path) -> str | None:
    if not checkpoints.can_resume(folder):
        return checkpoints.NO_OPTIMIZER
    if not checkpoints.is_sealed(folder):
        return None
    entries = checkpoints.read_manifest(folder) or {}
    # Our trainers verify their own on all ranks at once, where one process here would keep all nodes waiting.
    is_ours = "state.json" in entries and any(name.startswith("weights/shard-") for name in entries)
    is_large = sum(entry.bytes for entry in entries.values()) > _LARGE_BYTES
    return checkpoints.damage(folder, checksums=not (is_ours and is_large))


def _is_finished(folder: Path) -> bool:
    if checkpoints.is_sealed(folder):
        return True
    # Trainer writes its state last. Our own checkpoints have that file too, from the start, beside state.json.
    if (folder / "state.json").exists() or (folder / "checkpoint-is-incomplete.txt").exists():
        return False
    with suppress(ValueError):
        return bool(json.loads(checkpoints.read_file(folder, "trainer_state.json") or b""))
    return False


def has_unfinished(root: Path) -> bool:
    """Returns whether the checkpoint with the highest step is still being written, as far as that can be seen."""
    with suppress(checkpoints.CheckpointError):
        return any(not _is_finished(folder) for folder in checkpoints.candidates(root)[:1])
    return False


def newest_step(root: Path) -> int | None:
    """Returns the newest checkpoint's step, by names only. A script that seals nothing is taken at its word."""
    folders = checkpoints.numbered(root)
    sealed = [folder for folder in folders if os.path.exists(folder / checkpoints.MANIFEST)]
    return checkpoints.step_of((sealed or folders)[-1]) if folders else None


def last_written(root: Path) -> float:
    """Returns when any file of a checkpoint was last written, by the file system's clock, or 0 if never."""
    times = [0.0]
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in (name for name in names if not checkpoints.is_marker(name)):
            with suppress(OSError):
                times.append(os.stat(os.path.join(folder, name)).st_mtime)
    return max(times)
