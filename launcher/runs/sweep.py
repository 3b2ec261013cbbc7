"""A sweep's folder, and its record `sweep.json`. Its runs are ordinary ones, and lie beside it."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.runs.run import RECORD_FILE as RUN_FILE
from launcher.runs.run import Run
from validations.errors import UsageError
from validations.types import Settings

FORMAT = 1
RECORD_FILE = "sweep.json"


class PointRecord(Settings):
    run: str
    """Its folder, relative to the sweep's."""
    overrides: dict[str, str]
    """The keys that vary, as typed."""


class SweepRecord(Settings):
    format: int = FORMAT
    name: str
    created: str
    max_parallel: int | None
    shared: str | None
    """The run of the stages that all points have in common, relative to the sweep's folder."""
    points: tuple[PointRecord, ...]


@dataclass(frozen=True)
class Point:
    run: Run
    overrides: Mapping[str, str]


@dataclass(frozen=True)
class Sweep:
    folder: Path
    name: str
    max_parallel: int | None
    shared: Run | None
    points: Sequence[Point]

    @classmethod
    def open(cls, folder: Path) -> "Sweep":
        folder, record = Path(os.path.abspath(folder)), _read(folder)
        points = [Point(Run.open(folder / point.run), point.overrides) for point in record.points]
        shared = Run.open(folder / record.shared) if record.shared else None
        return cls(folder, record.name, record.max_parallel, shared, points)

    @property
    def runs(self) -> list[Run]:
        """The shared run first."""
        return [*filter(None, [self.shared]), *(point.run for point in self.points)]


def _read(folder: Path) -> SweepRecord:
    file = folder / RECORD_FILE
    try:
        data = json.loads(file.read_text(encoding="utf-8"))
        if data["format"] > FORMAT:
            raise UsageError(
                f"{file} has format {data['format']}, from a newer release. Upgrade the launcher."
            )
        return SweepRecord.model_validate(data)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{file} is not a sweep's record: {error}") from error


def find_sweeps(reference: str, results_dir: Path) -> dict[Path, str]:
    """The folders that a folder or a name stands for, each with the time when it was made."""
    for folder in (Path(reference).expanduser(), results_dir / reference):
        if os.path.isfile(folder / RECORD_FILE):
            return {folder: ""}
        if os.path.isfile(folder / RUN_FILE):
            return {}
    named = {}
    for file in results_dir.glob(f"*-sweep-*/{RECORD_FILE}"):
        with suppress(UsageError):
            record = _read(file.parent)
            if reference in (record.name, f"{record.name}-sweep"):
                named[file.parent] = record.created
    return named
