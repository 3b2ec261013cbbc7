"""Gives all jobs of a run, or of a sweep, one place to note what they have spent and which messages were sent."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Protocol

from launcher.agent.spec import JobSpec

FOLDER = ".board"


class Board(Protocol):
    """A board holds marks, by topic. Its methods raise OSError if it is out of reach."""

    def claim(self, topic: str, mark: str) -> bool:
        """Sets a mark, and returns whether this call was the first to do so."""

    def marks(self, topic: str) -> list[str]: ...


def folder_of(stage_dir: Path, spec: JobSpec) -> Path:
    """Returns the board's folder. A sweep's own folder lies beside those of its runs."""
    run_dir = stage_dir.parent
    return (run_dir.with_name(spec.sweep) if spec.sweep else run_dir) / FOLDER


class DiskBoard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def claim(self, topic: str, mark: str) -> bool:
        (self._folder / topic).mkdir(parents=True, exist_ok=True)
        try:
            # This is atomic on NFS too, and needs no lock.
            (self._folder / topic / mark).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def marks(self, topic: str) -> list[str]:
        return os.listdir(self._folder / topic)
