"""Opens and finds sweeps, and defines their record `sweep.json`. Their runs are ordinary ones, and lie beside it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from launcher.agent.records import State
from launcher.runs.run import FORMAT, Run, read_model
from launcher.runs.run import RECORD_FILE as RUN_FILE
from launcher.runs.status import RunStatus, state_of
from launcher.runs.tally import Tally
from validations.errors import UsageError
from validations.types import Settings

RECORD_FILE = "sweep.json"
RESUMED_FILE = "resumed"
"""This file says that the sweep's own `submit.sh` has had its turn, and that its runs go in one by one."""
REMOVED = "removed"
"""This is shown as the state of a run whose folder has been deleted."""


class PointRecord(Settings):
    run: str
    """This is the run's folder, relative to the sweep's."""
    overrides: dict[str, str]
    """These are the keys that vary, with their values as typed."""


class SweepRecord(Settings):
    format: int = FORMAT
    name: str
    created: str
    max_parallel: int | None
    shared: str | None
    """This is the folder of the stages that all points have in common, relative to the sweep's."""
    points: tuple[PointRecord, ...]


@dataclass(frozen=True)
class Point:
    run: Run
    overrides: Mapping[str, str]


@dataclass(frozen=True)
class RemovedRun:
    folder: Path
    place: int | None
    """A point had this index among all points. The shared run has none."""
    overrides: Mapping[str, str]


@dataclass(frozen=True)
class Sweep:
    folder: Path
    name: str
    max_parallel: int | None
    shared: Run | None
    points: Sequence[Point]
    """These are the points that are still there, at least one."""
    removed: Sequence[RemovedRun] = ()

    @classmethod
    def open(cls, folder: Path) -> "Sweep":
        folder, record = Path(os.path.abspath(folder)), read_model(folder / RECORD_FILE, SweepRecord, "sweep")
        removed: list[RemovedRun] = []

        def opened(path: str, place: int | None, overrides: Mapping[str, str]) -> Run | None:
            if os.path.lexists(folder / path / RUN_FILE):
                return Run.open(folder / path)
            removed.append(RemovedRun(Path(os.path.abspath(folder / path)), place, overrides))
            return None

        shared = opened(record.shared, None, {}) if record.shared else None
        points = [
            Point(run, point.overrides)
            for place, point in enumerate(record.points)
            if (run := opened(point.run, place, point.overrides))
        ]
        if not points:
            raise UsageError(
                f"all points of {folder.name} have been removed from {folder.parent}. "
                "Put the sweep's folder beside them, or remove it too."
            )
        return cls(folder, record.name, record.max_parallel, shared, points, tuple(removed))

    @property
    def runs(self) -> list[Run]:
        """Returns the shared run, if there is one, and then the points' runs."""
        return [*filter(None, [self.shared]), *(point.run for point in self.points)]

    def select(self, stage: str | None) -> list[tuple[Run, list[str]]]:
        """Returns each run with the names of all its stages, or those runs that have the given stage."""
        found = [pair for run in self.runs if stage in (None, *run.stage_names) for pair in run.select(stage)]
        if not found:
            raise UsageError(f"no run of {self.folder.name} has a stage {stage}.")
        return found

    def summaries(self) -> list[dict[str, Any]]:
        """Returns what `json=true` prints, which is one line for each point."""
        folders = {"sweep_dir": str(self.folder), "shared_run_dir": self.shared and str(self.shared.folder)}
        return [
            p.run.with_job_ids().summaries()[0] | folders | {"overrides": p.overrides} for p in self.points
        ]


RunOrSweep = TypeVar("RunOrSweep", Run, Sweep)


@dataclass(frozen=True)
class SweepStatus:
    state: State
    shared: RunStatus | None
    points: Sequence[RunStatus]

    @classmethod
    def of(cls, sweep: Sweep, statuses: Sequence[RunStatus]) -> "SweepStatus":
        """Builds it from the statuses of `sweep.runs`."""
        return cls(state_of(statuses), statuses[0] if sweep.shared else None, statuses[-len(sweep.points) :])

    @property
    def tally(self) -> Tally:
        return Tally.sum(run.tally for run in self.runs)

    @property
    def runs(self) -> list[RunStatus]:
        """Returns the statuses in the order of `Sweep.runs`."""
        return [*filter(None, [self.shared]), *self.points]


def find_sweeps(reference: str, results_dir: Path) -> dict[Path, str]:
    """Returns the sweep folders that a folder or a name stands for, each with the time when it was made."""
    for folder in (Path(reference).expanduser(), results_dir / reference):
        if os.path.isfile(folder / RECORD_FILE):
            return {folder: ""}
        if os.path.isfile(folder / RUN_FILE):
            return {}
    named = {}
    for file in results_dir.glob(f"*-sweep-*/{RECORD_FILE}"):
        with suppress(UsageError):
            record = read_model(file, SweepRecord, "sweep")
            if reference in (record.name, f"{record.name}-sweep"):
                named[file.parent] = record.created
    return named
