"""Files that are whole or absent."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only if the block ends well. Until then it is hidden from readers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, object]) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps({"format": 1, **content}, indent=2).encode() + b"\n")


def remove_partial_files(folder: Path) -> None:
    """What killed processes left. Call it when nothing writes to the folder."""
    for path in folder.rglob(".*.partial"):
        path.unlink(missing_ok=True)
