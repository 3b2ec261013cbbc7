"""Opens and finds run folders, and defines their record `run.json`."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field

from launcher import __version__
from launcher.agent import cancellation, privacy
from launcher.agent.files import write_atomically
from launcher.plan import Dependency, Fingerprint, LocalCode, Outside, Plan, Resources, Taken
from validations.errors import UsageError, suggest
from validations.forecast import Forecast
from validations.types import Settings

FORMAT = 1
RECORD_FILE = "run.json"

S = TypeVar("S", bound=Settings)


class StageRecord(Settings, populate_by_name=True):
    name: str
    stage_class: str = Field(alias="class")
    device: str
    instance_type: str
    nodes: int
    processes_per_node: int
    time_limit: int | None
    depends_on: tuple[str, ...]
    job_id: str | None = None
    show_log: bool = False
    warnings: tuple[str, ...] = ()
    """These come from the launch or from the last resume."""
    reused_from: str | None = None
    """This is the folder of the run whose result the stage has, in place of a job of its own."""
    fingerprint: Fingerprint = Fingerprint()
    code: tuple[str, str | None] | None = None
    """The stage's code was copied from this folder, and this is its entry."""
    resources: Resources = Resources()
    dollars_per_hour: float | None = None
    """An hour on one of its nodes costs this much, if that is known."""
    forecast: Forecast | None = None


class AfterRecord(Settings):
    job_ids: tuple[str, ...]
    run_dir: str | None
    cluster: str | None


class RunRecord(Settings):
    format: int = FORMAT
    name: str
    run_id: str
    created: str
    cluster: str
    cluster_settings: dict[str, Any]
    dependency: Dependency
    after: AfterRecord | None
    secrets: tuple[str, ...]
    optional_secrets: tuple[str, ...]
    stages: tuple[StageRecord, ...]
    sweep: str | None = None
    version: str | None = None
    """This release of the launcher wrote the run, or last resumed it."""
    taken: dict[str, Taken] = Field(default_factory=dict)
    outside: tuple[Outside, ...] = ()
    hub_as_of: str | None = None

    @classmethod
    def of(cls, plan: Plan, cluster: str, settings: Settings, created: str) -> "RunRecord":
        after = plan.after
        return cls(
            name=plan.name,
            run_id=plan.run_id,
            created=created,
            cluster=cluster,
            cluster_settings=settings.saved(),
            dependency=plan.dependency,
            after=after
            and AfterRecord(
                job_ids=after.job_ids, run_dir=after.run_dir and str(after.run_dir), cluster=after.cluster
            ),
            sweep=plan.sweep,
            version=__version__,
            taken=dict(plan.taken),
            outside=plan.outside,
            hub_as_of=plan.hub_as_of,
            secrets=plan.secrets,
            optional_secrets=plan.optional_secrets,
            stages=tuple(
                StageRecord(
                    name=job.name,
                    stage_class=job.stage_class,
                    device=job.device.value,
                    instance_type=job.instance.name,
                    nodes=job.nodes,
                    processes_per_node=job.processes_per_node,
                    time_limit=job.time_limit,
                    depends_on=job.depends_on,
                    show_log=job.show_log,
                    warnings=job.warnings,
                    reused_from=plan.taken[job.name].place.folder if job.name in plan.outcomes else None,
                    fingerprint=job.fingerprint,
                    resources=job.resources,
                    dollars_per_hour=job.dollars_per_hour,
                    forecast=job.forecast,
                    code=_origin_of(job.code) if isinstance(job.code, LocalCode) else None,
                )
                for job in plan.jobs
            ),
        )


def _origin_of(code: LocalCode) -> tuple[str, str | None]:
    return str(code.folder), str(code.entry) if code.entry else None


def read_model(file: Path, model: type[S], owner: str) -> S:
    """Reads the record of a run or a sweep, and refuses one from a newer release."""
    try:
        data = json.loads(file.read_text(encoding="utf-8"))
        if data["format"] > FORMAT:
            raise UsageError(
                f"{file} has format {data['format']}, from a newer release. Upgrade the launcher."
            )
        return model.model_validate(data)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{file} is not a {owner}'s record: {error}") from error


@dataclass(frozen=True)
class Run:
    """A run that has been written: its folder on this machine, and the record in it."""

    folder: Path
    record: RunRecord

    @classmethod
    def open(cls, folder: Path) -> "Run":
        return cls(Path(os.path.abspath(folder)), read_model(folder / RECORD_FILE, RunRecord, "run"))

    @property
    def runs(self) -> list["Run"]:
        """Returns this run as a list of one, so that a verb can treat it like a sweep."""
        return [self]

    @property
    def stage_names(self) -> list[str]:
        return [stage.name for stage in self.record.stages]

    def stage(self, name: str) -> StageRecord:
        if name not in self.stage_names:
            raise UsageError(f"{self.folder.name} has no stage {name}. {suggest(name, self.stage_names)}")
        return self.record.stages[self.stage_names.index(name)]

    def select(self, stage: str | None) -> list[tuple["Run", list[str]]]:
        """Returns this run with the names of all its stages, or with that of the given one."""
        return [(self, [self.stage(stage).name] if stage else self.stage_names)]

    def job_id(self, stage: str) -> str | None:
        """Returns the id of a stage's job. `submit.sh` notes it in `<stage>/job_id`, which needs no launcher."""
        file = self.folder / stage / "job_id"
        return (file.read_text().strip() if file.exists() else self.stage(stage).job_id) or None

    def job_ids(self) -> dict[str, str]:
        return {stage: job_id for stage in self.stage_names if (job_id := self.job_id(stage))}

    def set_job_id(self, stage: str, job_id: str) -> None:
        write_atomically(self.folder / stage / "job_id", job_id + "\n")

    def with_job_ids(self) -> "Run":
        """Brings `run.json` up to date with the ids that submission noted, and returns the updated run."""
        stages = tuple(
            stage.model_copy(update={"job_id": self.job_id(stage.name)}) for stage in self.record.stages
        )
        run = Run(self.folder, self.record.model_copy(update={"stages": stages}))
        if run != self:
            with privacy.as_private_as([self.folder], file := self.folder / RECORD_FILE):
                write_atomically(file, json.dumps(run.record.saved(), indent=2) + "\n")
        return run

    def summaries(self) -> list[dict[str, Any]]:
        """Returns what `json=true` prints, which is one line for a run."""
        return [self.record.saved() | {"run_dir": str(self.folder)}]

    @property
    def cancelled(self) -> bool:
        return (self.folder / cancellation.FILE).exists()

    def mark_cancelled(self) -> None:
        (self.folder / cancellation.FILE).touch()

    def unmark_cancelled(self) -> None:
        (self.folder / cancellation.FILE).unlink(missing_ok=True)


def list_runs(results_dir: Path, warn: Callable[[str], object] = lambda text: None) -> list[Run]:
    """Returns the runs in a folder, oldest first. `warn` hears of each whose record cannot be read."""
    runs = []
    for file in results_dir.glob(f"*/{RECORD_FILE}"):
        try:
            runs.append(Run.open(file.parent))
        except UsageError as error:
            warn(str(error).partition("\n")[0])
    return sorted(runs, key=lambda run: run.record.created)


def submitted_among(runs: list[Run]) -> list[Run]:
    """Leaves out what dry runs wrote, unless there is nothing else. They hold no work to build on."""
    return [run for run in runs if run.job_ids() or all(s.reused_from for s in run.record.stages)] or runs


def find_runs(reference: str, results_dir: Path) -> list[Run]:
    """Returns the runs that a folder or a name stands for, oldest first. Raises UsageError if there is none."""
    for folder in (Path(reference).expanduser(), results_dir / reference):
        if os.path.isfile(folder / RECORD_FILE):
            return [Run.open(folder)]
    runs = list_runs(results_dir)
    if named := [run for run in runs if run.record.name == reference]:
        return named
    near = suggest(reference, {name for run in runs for name in (run.folder.name, run.record.name)}, most=0)
    raise UsageError(
        f"{reference} is neither a run folder nor the name of a run in {results_dir}. "
        f"{near or 'Give its folder, or add base_results_dir=DIR.'}"
    )
