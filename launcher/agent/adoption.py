"""Gives a run the files of another run's stage. Large ones are hard links, so either run can be deleted."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.agent import records
from launcher.agent.files import read_json, write_atomically
from launcher.agent.spec import SPEC_FILE

RESULT, INPUT, CHECKPOINTS = "result", "input", "checkpoints"
"""What is taken: a reused stage, a stage of `from_run`, or the checkpoints that a stage goes on from."""
HUB_COMMITS = "hub_commits"
"""This folder of a run notes the commit of each hub model."""
OUTSIDE = "from_"
"""The folders of the stages of `from_run` have this before their names."""

_DONE = ".taken"
_HISTORY = ("metrics.jsonl", records.SAMPLES_FILE)
_OUTCOME = (*_HISTORY, *records.ACCOUNTS, records.WARNINGS_FILE, "ranks.json")
_PARTS = {
    RESULT: ("output", "checkpoints", "logs", *_OUTCOME),
    INPUT: ("output", "checkpoints", "config.yaml", *_OUTCOME),
    CHECKPOINTS: ("checkpoints", *_HISTORY),
}
_NEVER_EDITED = ("output", "checkpoints")
_SMALL = 1 << 20
_LARGEST_COPY = 1 << 30


def take_all(run_dir: Path, taken: Mapping[str, Mapping[str, Any]], warn: Callable[[str], object]) -> None:
    """Takes whatever is not here yet. Several processes may do so at once, and one that is cut short loses nothing."""
    for name, entry in taken.items():
        if not (run_dir / name / _DONE).exists() and (source := _source_of(run_dir, entry)):
            _take(source, run_dir / name, entry["part"], warn)


def take_commits(source_run: Path, run_dir: Path) -> None:
    for note in (source_run / HUB_COMMITS).glob("*"):
        _bring(note, run_dir / HUB_COMMITS / note.name, may_link=False)


def _source_of(run_dir: Path, entry: Mapping[str, Any]) -> Path | None:
    """Finds the stage in the run that it was taken from, else in the one that made it.

    On a cluster with its own disk, those lie beside this run, and not where the launcher has them.
    """
    places = (entry, entry.get("origin") or entry)
    folders = [
        run / place["stage"]
        for place in places
        for run in (run_dir.parent / place["run"], Path(place["folder"]))
    ]
    wanted = "checkpoints/*" if entry["part"] == CHECKPOINTS else "output/*"
    with_files = [folder for folder in folders if any(folder.glob(wanted))]
    return next((folder for folder in (*with_files, *folders) if records.read_record(folder)), None)


def _take(source: Path, target: Path, part: str, warn: Callable[[str], object]) -> None:
    record = records.read_record(source) or {}
    target.mkdir(exist_ok=True)
    if part == CHECKPOINTS or record.get("state") == "succeeded":
        storage = read_json(target / SPEC_FILE).get("storage") if part != INPUT else None
        for name in _NEVER_EDITED if storage else ():
            Path(storage or "", name).mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (target / name).symlink_to(Path(storage or "", name))
        files = [file for name in _PARTS[part] for file in _files(source, name)]
        pointers = [
            f for f in files if not _bring(source / f, target / f, may_link=f.parts[0] in _NEVER_EDITED)
        ]
        if pointers:
            warn(
                f"{target} only points at {source / pointers[0]}, which is too large to copy. Keep that run."
            )
        take_commits(source.parent, target.parent)
    if part == INPUT:
        spec = read_json(source / SPEC_FILE)
        inputs = [{**found, "stage": OUTSIDE + found["stage"]} for found in spec.get("inputs", ())]
        write_atomically(target / SPEC_FILE, json.dumps({"inputs": inputs, "format": 1}))
    if part != CHECKPOINTS:
        records.write_record(target, record)
    if part == CHECKPOINTS or record.get("state") == "succeeded":
        (target / _DONE).touch()


def _files(stage_dir: Path, name: str) -> Iterator[Path]:
    """Yields a file, or the files of a folder. A checkpoint's manifest comes after the files that it vouches for."""
    if (stage_dir / name).is_file():
        yield Path(name)
    for folder, _, names in os.walk(stage_dir / name, topdown=False):
        ordered = sorted(names, key=lambda own: own == "manifest.json")
        yield from (
            Path(folder, own).relative_to(stage_dir) for own in ordered if Path(folder, own).is_file()
        )


def _bring(source: Path, target: Path, *, may_link: bool) -> bool:
    """Links or copies a file. Returns False if the target can only point at it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    size = source.stat().st_size
    if target.name == records.WARNINGS_FILE or not target.exists():
        if may_link and size > _SMALL:
            # Another disk has no hard links to this one, and neither may a colleague's file.
            with suppress(OSError):
                os.link(source.resolve(), target)
                return True
        if size > _LARGEST_COPY:
            with suppress(FileExistsError):
                target.symlink_to(source.resolve())
            return not target.is_symlink()
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        shutil.copy2(source, draft)
        draft.replace(target)
    return True
