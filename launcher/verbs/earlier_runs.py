"""Looks at the runs that a new one takes from: what their stages are, how they ended, and where their files lie."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from launcher.agent import adoption, records, travelled
from launcher.agent.records import State
from launcher.agent.spec import JobSpec
from launcher.clusters.registry import cluster_of
from launcher.plan import Outside, Place, Taken
from launcher.planning.schema import Config
from launcher.runs.outcomes import cleaned_of
from launcher.runs.run import RECORD_FILE, Run, find_runs, submitted_among
from launcher.runs.status import Observation, RunStatus, StageStatus, is_settled, run_status
from launcher.runs.sweep import Sweep, find_sweeps
from launcher.settings.base import SCRIPT_KEY, config_key
from launcher.settings.dotted import get, map_leaves
from validations.errors import UsageError


def load_yaml(file: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(file.read_text(encoding="utf-8")))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {file}: {error}") from error


def run_or_best_point(target: Run | Sweep) -> tuple[Run, str]:
    """Returns a run, or a sweep's best point, with words for the plan that name it."""
    if isinstance(target, Run):
        return target, target.folder.name
    from launcher.verbs.best_point import best_point

    run, why = best_point(target)
    return run, f"{run.folder.name} (of {target.folder.name}: {why})"


def find_run_or_sweep(reference: str, results_dir: Path) -> Run | Sweep:
    """Returns the run or sweep in a folder, or the newest of that name. A sweep's points do not count."""
    sweeps = find_sweeps(reference, results_dir)
    try:
        runs = submitted_among(find_runs(reference, results_dir))
    except UsageError:
        if not sweeps:
            raise
        runs = []
    found = sweeps | {run.folder: run.record.created for run in runs if not (sweeps and run.record.sweep)}
    newest = max(found, key=found.__getitem__)
    return Sweep.open(newest) if newest in sweeps else Run.open(newest)


@dataclass(frozen=True)
class EarlierRun:
    run: Run

    @cached_property
    def _observed(self) -> Mapping[str, Observation]:
        return (
            {} if is_settled(self.run) or not self.run.job_ids() else cluster_of(self.run).observe(self.run)
        )

    @cached_property
    def status(self) -> RunStatus:
        return run_status(self.run, self._observed)

    @cached_property
    def config(self) -> dict[str, Any]:
        return load_yaml(self.run.folder / "config.yaml")

    @cached_property
    def shared(self) -> "EarlierRun | None":
        """Returns the run that holds the stages which this point of a sweep shares with the others."""
        borrowed = JobSpec.read(self.run.folder / self.run.stage_names[-1]).borrowed
        folder = self.run.folder.with_name(next(iter(borrowed.values()))) if borrowed else None
        return EarlierRun(Run.open(folder)) if folder and (folder / RECORD_FILE).exists() else None

    def stages(self) -> Iterator["EarlierStage"]:
        """Yields its stages in order, with those that it shares in a sweep."""
        if self.shared:
            yield from self.shared.stages()
        yield from (EarlierStage(self, status) for status in self.status.stages)

    def record_of(self, stage: str) -> Mapping[str, Any]:
        seen = self._observed.get(stage)
        return (seen and seen.record) or records.read_record(self.run.folder / stage) or {}

    def origin_of(self, name: str) -> Place:
        """Returns where the files of a stage, or of a folder of `from_run`, were made."""
        taken = self.run.record.taken.get(name)
        if taken and taken.part != adoption.CHECKPOINTS:
            return taken.origin or taken.place
        holder = self.shared.run if self.shared and name in self.shared.run.stage_names else self.run
        return Place(holder.record.run_id, str(holder.folder), name)

    def is_on_the_cluster_of(self, config: Config) -> bool:
        """Says whether the jobs of a run with that config keep their files where this run's do."""
        theirs, own = self.run.record.cluster_settings, config.cluster.settings.saved()
        return self.run.record.cluster == config.cluster_name and all(
            get(theirs, key) == get(own, key) for key in config.cluster.fixed_keys
        )

    def outside(self) -> tuple[Outside, ...]:
        """Describes it as the `from_run` of another. What it took from a third run comes first."""
        inherited = (self._passed_on(one, adoption.OUTSIDE + one.name) for one in self.run.record.outside)
        return (*inherited, *(stage.as_outside() for stage in self.stages()))

    def own_outside(self) -> tuple[Outside, ...]:
        """Returns its own `from_run`, for a run that repeats it. That third run may be gone by now."""
        return tuple(self._passed_on(one, one.name) for one in self.run.record.outside)

    def _passed_on(self, one: Outside, name: str) -> Outside:
        place = Place(self.run.record.run_id, str(self.run.folder), one.name)
        return replace(
            one, name=name, taken=Taken(adoption.INPUT, place, one.taken.origin or one.taken.place)
        )


@dataclass(frozen=True)
class EarlierStage:
    earlier: EarlierRun
    status: StageStatus

    @property
    def name(self) -> str:
        return self.status.name

    @property
    def run(self) -> Run:
        return self.earlier.run

    @property
    def folder(self) -> Path:
        return self.run.folder / self.name

    @property
    def has_succeeded(self) -> bool:
        return self.status.state is State.SUCCEEDED

    @property
    def has_lost_its_weights(self) -> bool:
        return "weights" in cleaned_of(self.folder)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return dict(map_leaves(load_yaml(self.folder / "config.yaml"), travelled.original))

    def taken(self, part: str) -> Taken:
        place = Place(self.run.record.run_id, str(self.run.folder), self.name)
        origin = self.earlier.origin_of(self.name)
        return Taken(part, place, None if origin == place else origin)

    def input_origins(self) -> set[tuple[str, str]]:
        origins = (self.earlier.origin_of(found["stage"]) for found in JobSpec.read(self.folder).inputs)
        return {(origin.run, origin.stage) for origin in origins}

    def as_outside(self) -> Outside:
        saved = self.earlier.config
        listed = {entry.rpartition("@")[2]: entry.partition("@")[0] for entry in saved.get("stages") or ()}
        kind = "custom" if saved.get(SCRIPT_KEY) else listed.get(self.name, self.name)
        record = self.run.stage(self.name)
        return Outside(
            name=adoption.OUTSIDE + self.name,
            kind=kind,
            family=(saved.get(config_key(self.name)) or {}).get("family"),
            device=record.device,
            settings=self.settings,
            taken=self.taken(adoption.INPUT),
            fingerprint=record.fingerprint,
        )
