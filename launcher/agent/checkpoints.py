"""Finds, verifies and seals checkpoints. A checkpoint exists once its manifest does, and not before.

    checkpoints/checkpoint-<step>/
      weights/*.safetensors     each rank's pieces of the trained tensors, with their offsets in the whole
      optimizer/*.safetensors   likewise, for the optimiser's moments
      state.json                step, schedule, position in the data, seed
      config.json, tokenizer*   the model's; adapter_config.json or bottleneck_config.json for an adapter
      weights-only.txt          `clean` has removed the optimiser's state: this is a model, and cannot be resumed
      manifest.json             written last: {"format": 1, "step", "files": {path: {"bytes", "sha256"}}}

The layout is the same for every strategy. A script of your own may write any files, then call `seal`.
"""

from __future__ import annotations

import fnmatch
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from launcher.agent import records
from launcher.agent.files import write_atomically
from validations.errors import LauncherError

MANIFEST = "manifest.json"
WEIGHTS_ONLY = "weights-only.txt"
OPTIMIZER_PARTS = ("optimizer", "*/optimizer", "optimizer.pt", "optimizer.bin", "optimizer.safetensors")
"""These files and folders of a checkpoint hold an optimiser's state. PPO's critic has a folder of its own."""
_UPLOAD_MARKERS = (".sagemaker-uploading", ".sagemaker-uploaded")
_IS_MISSING = "is missing"
NO_OPTIMIZER = f"the optimiser's state {_IS_MISSING}"


class CheckpointError(LauncherError):
    """Saved work cannot be used just now. Going on without it would lose it, so the stage must stop."""


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"cannot read the checkpoint at {path}: {error.strerror}. All checkpoints are kept"
    )


@dataclass(frozen=True)
class Entry:
    """Describes one file of a checkpoint, as its manifest does."""

    bytes: int
    sha256: str


def is_marker(name: str) -> bool:
    """Returns whether this is one of the files that SageMaker puts beside ours while it uploads them, and removes."""
    return name.endswith(_UPLOAD_MARKERS)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and not is_marker(path.name)]


def folder_for(root: Path, step: int) -> Path:
    return root / f"checkpoint-{step}"


def step_of(folder: Path) -> int | None:
    match = re.fullmatch(r"checkpoint-([0-9]+)", folder.name)
    return int(match.group(1)) if match else None


def numbered(root: Path) -> list[Path]:
    """Returns every `checkpoint-<step>` folder, complete or not, oldest first."""
    found = [path for path in root.glob("checkpoint-*") if step_of(path) is not None and path.is_dir()]
    return sorted(found, key=lambda path: step_of(path) or 0)


def candidates(root: Path) -> list[Path]:
    """Returns everything named `checkpoint-<step>`, newest first.

    A root that cannot be listed is not taken for empty.
    """
    try:
        found = [path for path in root.iterdir() if step_of(path) is not None and not os.path.isfile(path)]
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not root.is_symlink():
            return []
        raise _unreadable(root, error) from error
    return sorted(found, key=lambda path: -(step_of(path) or 0))


def read_file(folder: Path, name: str) -> bytes | None:
    """Returns a small file of a checkpoint, or None if the folder can be read and lacks it."""
    try:
        return (folder / name).read_bytes() if name in os.listdir(folder) else None
    except OSError as error:
        if not os.path.lexists(folder) and isinstance(error, FileNotFoundError):
            return None
        raise _unreadable(folder / name, error) from error


def is_sealed(folder: Path) -> bool:
    return read_file(folder, MANIFEST) is not None


def read_manifest(folder: Path) -> dict[str, Entry] | None:
    """Returns the files of a checkpoint, or None if its manifest is absent or corrupt. A read error raises."""
    try:
        files = json.loads(read_file(folder, MANIFEST) or b"")["files"]
        entries = {name: Entry(int(entry["bytes"]), entry["sha256"]) for name, entry in files.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    entries = {name: entry for name, entry in entries.items() if not is_marker(name)}
    escapes = any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in entries)
    return None if escapes or not entries else entries


def describe(path: Path) -> Entry:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
        return Entry(file.tell(), digest.hexdigest())


def file_damage(folder: Path, name: str, expected: Entry, *, checksums: bool = True) -> str | None:
    """Returns what is wrong with one file, if anything. A read error proves nothing about it, and raises."""
    path = folder / name
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
        if size != expected.bytes:
            return f"{name} has {size} bytes, not {expected.bytes}"
        if checksums and describe(path) != expected:
            return f"{name} fails its checksum"
    except FileNotFoundError:
        return f"{name} {_IS_MISSING}"
    except OSError as error:
        raise _unreadable(path, error) from error
    return None


def may_pass(problem: str) -> bool:
    """Returns whether a checkpoint with this damage may yet be whole: a missing file can be on its way, or come
    back."""
    return problem.endswith(_IS_MISSING)


def lies_in(name: str, pattern: str) -> bool:
    """Returns whether a relative path matches the glob pattern, or lies in a folder that does."""
    parts, wanted = name.split("/"), pattern.split("/")
    return len(parts) >= len(wanted) and all(map(fnmatch.fnmatchcase, parts, wanted))


def _of_the_optimizer(names: Iterable[str]) -> set[str]:
    return {name for name in names if any(lies_in(name, part) for part in OPTIMIZER_PARTS)}


def can_resume(folder: Path) -> bool:
    """Returns whether a whole checkpoint still has its optimiser's state. Without that it is only a model."""
    states = _of_the_optimizer(read_manifest(folder) or ())
    return read_file(folder, WEIGHTS_ONLY) is None and all((folder / name).exists() for name in states)


def disown_optimizer(folder: Path) -> None:
    """Makes a checkpoint whole without its optimiser's files, which the caller may then delete."""
    entries = read_manifest(folder)
    # Both files are replaced and not edited, since another run may have hard links to them.
    write_atomically(folder / WEIGHTS_ONLY, "This loads as a model. Training cannot resume from it.\n")
    if entries is not None:
        kept = {name: entries[name] for name in entries.keys() - _of_the_optimizer(entries)}
        seal(folder, step_of(folder) or 0, kept | settle(folder, [folder / WEIGHTS_ONLY]))


def damage(folder: Path, *, checksums: bool = True) -> str | None:
    """Returns why a checkpoint cannot be loaded, or None if it is whole. Without checksums, only sizes are compared.

    To go on training from it, ask `can_resume` too.
    """
    entries = read_manifest(folder)
    if entries is None:
        return f"it has no readable {MANIFEST}"
    states = _of_the_optimizer(entries)
    # On a cluster's own storage, `clean` can delete these but cannot write the manifest anew.
    if states != entries.keys() and not any(os.path.lexists(folder / name) for name in states):
        entries = {name: entry for name, entry in entries.items() if name not in states}
    problems = (file_damage(folder, name, entry, checksums=checksums) for name, entry in entries.items())
    return next(filter(None, problems), None)


def complete(root: Path) -> list[Path]:
    """Returns the checkpoints whose files are all there at the right size, oldest first. Reads no weights."""
    found = []
    for folder in numbered(root):
        with suppress(CheckpointError):
            if damage(folder, checksums=False) is None:
                found.append(folder)
    return found


def first_whole(
    folders: Iterable[Path], problem_of: Callable[[Path], str | None], warn: Callable[[str], object]
) -> Path | None:
    """Returns the first of these finished checkpoints that has no problem. If they all have one, that is an error."""
    problems: dict[Path, str] = {}
    for folder in folders:
        if (problem := problem_of(folder)) is None:
            for passed, reason in problems.items():
                warn(f"{passed} is damaged or unfinished, and is passed over: {reason}")
            return folder
        problems[folder] = problem
    if problems:
        folder, problem = next(iter(problems.items()))
        raise CheckpointError(
            f"no checkpoint in {folder.parent} is whole ({folder.name}: {problem}). All are kept. "
            "To start from step 0, move them away"
        )
    return None


def newest(
    root: Path, warn: Callable[[str], object] = records.warn, *, checksums: bool = True
) -> Path | None:
    """Returns the newest whole checkpoint, or None if none was ever sealed. `warn` hears of each newer, damaged one.

    Raises CheckpointError if one cannot be read, or if there are sealed ones and none is whole.
    """
    sealed = filter(is_sealed, candidates(root))
    return first_whole(sealed, lambda folder: damage(folder, checksums=checksums), warn)


def settle(folder: Path, paths: Iterable[Path]) -> dict[str, Entry]:
    """Flushes files to the disk, and describes them for the manifest."""
    entries = {}
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
        entries[path.relative_to(folder).as_posix()] = describe(path)
    return entries


def seal(folder: Path, step: int, entries: Mapping[str, Entry] | None = None) -> None:
    """Writes the manifest, by default of every file in the folder. Call it once all ranks have written."""
    if entries is None:
        own = {folder / MANIFEST, *folder.glob(f".{MANIFEST}.*")}
        entries = settle(folder, [path for path in files_in(folder) if path not in own])
    listed = {name: vars(entry) for name, entry in sorted(entries.items())}
    write_atomically(folder / MANIFEST, json.dumps({"format": 1, "step": step, "files": listed}, indent=1))


def remove(folder: Path) -> None:
    """Deletes a checkpoint.

    The manifest goes first, so that an interrupted deletion leaves nothing that looks whole.
    """
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def prune(
    root: Path,
    safe_step: int,
    keep: int,
    needs: Callable[[Path], int | None] = lambda folder: None,
    spared: int | None = None,
) -> None:
    """Given a whole checkpoint at `safe_step`, keeps `keep` sealed ones up to it and deletes the older.

    `needs` returns the step of a further checkpoint that must stay as long as the given one does.
    The checkpoint of the step `spared` stays too.
    """
    older = [folder for folder in numbered(root) if (step_of(folder) or 0) < safe_step]
    try:
        sealed = [folder for folder in reversed(older) if read_manifest(folder) is not None]
        kept = [folder_for(root, safe_step), *sealed[: keep - 1]]
        kept += [folder for folder in sealed if step_of(folder) == spared]
        needed = set(map(needs, kept))
    except CheckpointError:
        return  # the next checkpoint's turn makes up for it
    for folder in older:
        if folder not in kept and step_of(folder) not in needed:
            remove(folder)
