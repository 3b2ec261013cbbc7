"""Files that are whole or absent."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from launcher.agent.records import DRAFT_SUFFIX, whole_file


def atomic_file(path: Path) -> AbstractContextManager[BinaryIO]:
    """Its folder is made if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return whole_file(path)


def write_json(path: Path, content: Mapping[str, object]) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps({"format": 1, **content}, indent=2).encode() + b"\n")


def remove_partial_files(folder: Path) -> None:
    """What killed processes left. Call it when nothing writes to the folder."""
    for path in folder.rglob(f".*{DRAFT_SUFFIX}"):
        path.unlink(missing_ok=True)
