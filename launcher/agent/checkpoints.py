"""Finds, verifies and seals checkpoints. A checkpoint exists once its manifest does, and not before.

    checkpoints/checkpoint-<step>/
      weights/*.safetensors     each rank's pieces of the trained tensors, with their offsets in the whole
      optimizer/*.safetensors   likewise, for the optimiser's moments
      state.json                step, schedule, position in the data, seed
      config.json, tokenizer*   the model's; adapter_config.json or bottleneck_config.json for an adapter
      manifest.json             written last: {"format": 1, "step", "files": {path: {"bytes", "sha256"}}}

The layout is the same for every strategy. A script of your own may write any files, then call `seal`.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Entry:
    """One file, as the manifest describes it."""

    bytes: int
    sha256: str


def folder_for(root: Path, step: int) -> Path:
    return root / f"checkpoint-{step}"


def step_of(folder: Path) -> int | None:
    match = re.fullmatch(r"checkpoint-([0-9]+)", folder.name)
    return int(match.group(1)) if match else None


def numbered(root: Path) -> list[Path]:
    """Every `checkpoint-<step>` folder, complete or not, oldest first."""
    found = [path for path in root.glob("checkpoint-*") if step_of(path) is not None and path.is_dir()]
    return sorted(found, key=lambda path: step_of(path) or 0)


def read_manifest(folder: Path) -> dict[str, Entry] | None:
    """The files of a checkpoint, or None if it has no readable manifest."""
    try:
        files = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["files"]
        entries = {name: Entry(int(entry["bytes"]), entry["sha256"]) for name, entry in files.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    escapes = any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in entries)
    return None if escapes or not entries else entries


def describe(path: Path) -> Entry:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
        return Entry(file.tell(), digest.hexdigest())


def file_damage(folder: Path, name: str, expected: Entry, *, checksums: bool = True) -> str | None:
    """What is wrong with one file, if anything."""
    path = folder / name
    try:
        if (size := path.stat().st_size) != expected.bytes:
            return f"{name} has {size} bytes, not {expected.bytes}"
        if checksums and describe(path) != expected:
            return f"{name} fails its checksum"
    except FileNotFoundError:
        return f"{name} is missing"
    except OSError as error:
        return f"{name} cannot be read ({error.strerror})"
    return None


def damage(folder: Path, *, checksums: bool = True) -> str | None:
    """Why a checkpoint cannot be used, or None if it is whole. Without checksums, only sizes are compared."""
    entries = read_manifest(folder)
    if entries is None:
        return f"it has no readable {MANIFEST}"
    problems = (file_damage(folder, name, entry, checksums=checksums) for name, entry in entries.items())
    return next(filter(None, problems), None)


def complete(root: Path) -> list[Path]:
    """The checkpoints whose files are all there at the right size, oldest first. Reads no weights."""
    return [folder for folder in numbered(root) if damage(folder, checksums=False) is None]


def newest(root: Path, warn: Callable[[str], object] = print, *, checksums: bool = True) -> Path | None:
    """The newest whole checkpoint. `warn` hears of each newer one that was finished but is damaged."""
    for folder in reversed(numbered(root)):
        problem = damage(folder, checksums=checksums)
        if problem is None:
            return folder
        if (folder / MANIFEST).exists():
            warn(f"warning: {folder} is damaged and is passed over: {problem}")
    return None


def settle(folder: Path, paths: Iterable[Path]) -> dict[str, Entry]:
    """Flush files to the disk and describe them for the manifest."""
    entries = {}
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
        entries[path.relative_to(folder).as_posix()] = describe(path)
    return entries


def seal(folder: Path, step: int, entries: Mapping[str, Entry] | None = None) -> None:
    """Write the manifest, by default of every file in the folder. Call it once all ranks have written."""
    draft = folder / f".{MANIFEST}.draft"
    if entries is None:
        files = [path for path in folder.rglob("*") if path.is_file()]
        entries = settle(folder, [path for path in files if path not in (draft, folder / MANIFEST)])
    listed = {name: vars(entry) for name, entry in sorted(entries.items())}
    with draft.open("w", encoding="utf-8") as file:
        json.dump({"format": 1, "step": step, "files": listed}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / MANIFEST)


def remove(folder: Path) -> None:
    """The manifest goes first, so that an interrupted deletion leaves nothing that looks whole."""
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def prune(root: Path, safe_step: int, keep: int) -> None:
    """Given a whole checkpoint at `safe_step`, keep `keep` sealed ones up to it and delete the older."""
    older = [folder for folder in numbered(root) if (step_of(folder) or 0) < safe_step]
    sealed = [folder for folder in reversed(older) if read_manifest(folder) is not None]
    for folder in set(older) - set(sealed[: keep - 1]):
        remove(folder)
