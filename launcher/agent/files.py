"""Writes files atomically, so that a reader sees all of one or none of it, and locks them."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL_FILES = ".*.partial"
"""This pattern matches the files that are being written, and those that a killed process left."""


@contextmanager
def atomic_file(path: Path, *, parents: bool = False, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Opens a hidden file for writing, which replaces `path` only if the block ends without an error.

    With `parents`, missing folders are made. The umask applies to `mode`.
    """
    if parents:
        path.parent.mkdir(parents=True, exist_ok=True)
    # Not named by process id: pods that share a volume have the same ones.
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes, *, parents: bool = False, mode: int = 0o666) -> None:
    """Writes bytes, or text as UTF-8, through `atomic_file`."""
    with atomic_file(path, parents=parents, mode=mode) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: Mapping[str, object]) -> None:
    """Writes a JSON object with its format's version, and makes its folder if need be."""
    write_atomically(path, json.dumps({"format": 1, **content}, indent=2) + "\n", parents=True)


def read_json(file: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if the file is missing or holds none."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}


def remove_partial_files(folder: Path) -> None:
    """Removes what killed writers left. Call it only while nothing writes to the folder."""
    for path in folder.rglob(PARTIAL_FILES):
        path.unlink(missing_ok=True)


@contextmanager
def file_lock(path: Path, *, required: bool = True) -> Iterator[None]:
    """Waits for an exclusive lock on a file or folder, and holds it until the block or the process ends.

    Some network file systems have no locks. Unless the lock is `required`, the block then runs without one.
    """
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            if required:
                raise
        yield
    finally:
        os.close(descriptor)


def append_line(path: Path, line: str) -> None:
    """Adds a line of its own, also after the half of one that a kill or a full disk has left."""
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        start = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(start + line.encode() + b"\n")
