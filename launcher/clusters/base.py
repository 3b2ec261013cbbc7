"""Defines what a back end does: it renders a Plan to files, submits those files, observes and cancels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from launcher.agent import cancellation, records
from launcher.hardware.instance import Instance
from launcher.plan import Plan, SweepPlan
from launcher.runs import stamps
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import Fault, UsageError
from validations.types import Settings

S = TypeVar("S", bound=Settings)

CHUNK_BYTES = 2**20

Observed = Mapping[str, Observation]
"""This is what a scheduler knows of a run, by stage."""


@dataclass(frozen=True)
class LogChunk:
    text: str
    cursor: Any
    """Pass it back to get what follows."""


@dataclass(frozen=True)
class Finding:
    """Describes one thing that a launch needs, as `doctor` found it."""

    subject: str
    ok: bool
    detail: str = ""
    cure: str = ""


def awaited_jobs(plan: Plan, cluster: str) -> tuple[str, ...]:
    """Returns the ids of the jobs on that back end which the plan's stages wait for."""
    return plan.after.job_ids if plan.after and plan.after.cluster in (None, cluster) else ()


def check_after(plan: Plan, is_job_id: Callable[[str], object], job_id_is: str) -> Iterator[Fault]:
    """Yields a fault if `after` names no run, and does not look like a job of this back end either."""
    if plan.after and not plan.after.run_dir and not is_job_id(job := plan.after.job_ids[0]):
        yield Fault("after", f"is neither a run nor {job_id_is}", "`runs` lists the runs", job)


def wait_for_last_checkpoints(
    stages: Iterable[tuple[Run, str]], refresh: Callable[[], object] = lambda: None
) -> None:
    """Waits while these running stages of cancelled runs save and end. `refresh` brings their records here."""
    graces = {run.folder / stage: cancellation.grace_of(run.folder) or 0 for run, stage in stages}

    def poll() -> Iterable[Mapping[str, Any] | None]:
        refresh()
        return map(records.read_record, graces)

    cancellation.wait_for_checkpoints(poll, max(graces.values(), default=0))


@dataclass(frozen=True)
class Cluster(ABC, Generic[S]):
    """Starts `<plan.python> runtime.zip <stage folder>` once on each node of each job in `plan.to_run`.

    A job starts once those that `plan.edges` gives it have ended. Running the jobs in turn is always right.
    It sets NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT there. agent/contract.py lists what else it may set.
    """

    settings: S

    name: ClassVar[str]
    settings_model: ClassVar[type[Settings]]
    shares_files: ClassVar[bool] = True
    """This says whether jobs see this machine's files, the run folder among them."""
    single_machine: ClassVar[bool] = False
    """If true, jobs run on this machine, so a launch stays in the foreground."""
    starts_on_fewer_nodes: ClassVar[bool] = False
    """If true, a job may be started with NNODES set to any of its `fewer_nodes`."""
    sends_mail: ClassVar[bool] = False
    """If true, `render` has the scheduler write to `plan.mail`."""
    how_to_share: ClassVar[str] = "Remove it, or choose another cluster"
    """This is the cure where `shared_place` gives None."""
    default_image: ClassVar[str | None] = None
    """Jobs use this image when `container` is not set. The agent installs their packages on it."""
    poll_seconds: ClassVar[float] = 10
    """This is the longest pause between two polls while waiting."""
    default_cap: ClassVar[int | None] = None
    """At most this many points of a sweep run at a time, unless `sweep.max_parallel` is set."""
    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """These settings say where a run's jobs and results are, so `resume` cannot change them."""

    @property
    def login_host(self) -> str | None:
        """Returns the host, for `ssh`, that sees the jobs' files, if this machine does not."""
        return None

    def shared_place(self, plan: Plan) -> str | None:
        """Names the place of the run's folder, if all its jobs see that folder and it outlives them.

        Runs with the same place see each other's folders. `budget` and `notify` count on both.
        """
        return str(plan.run_dir.parent) if self.shares_files else None

    def travelling(self, plan: Plan) -> Iterable[str]:
        """Returns the paths of this machine that go to `login_host` with the run. The jobs read all others there."""
        return ()

    def stats_of(self, path: str) -> stamps.Stats:
        """Lists the files at a path of `login_host`."""
        return []

    def is_the_scheduler_of(self, run: Run) -> bool:
        """Returns whether that run's job ids mean something here."""
        return run.record.cluster == self.name and run.record.cluster_settings.get("ssh") == self.login_host

    def detect_instance(self) -> Instance | None:
        return None

    def check(self, plan: Plan) -> Iterable[Fault]:
        """Returns what this cluster cannot do with the plan, without asking any server."""
        return ()

    def warnings(self, plan: Plan) -> Iterable[str]:
        """Returns what this cluster will do with the plan that the user may not expect, without asking any server."""
        return ()

    @abstractmethod
    def render(self, plan: Plan) -> Mapping[str, str]:
        """Returns `submit.sh` and this cluster's file for each stage, by path in the run folder. It writes nothing."""

    @abstractmethod
    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        """Sends what `render` wrote, all or nothing, and notes each stage's id with `run.set_job_id`.

        Raises UsageError if the run is in already, and ClusterError if the cluster is away or refuses.
        """

    @abstractmethod
    def observe(self, run: Run) -> Mapping[str, Observation]:
        """Returns what the scheduler knows, by stage."""

    @abstractmethod
    def cancel(self, run: Run) -> None:
        """Ends every job of the run. It is safe to repeat.

        `cancellation.grace_of(run.folder)` is how long a running stage may take for a last checkpoint first.
        """

    def recover_records(self, run: Run) -> None:
        """Brings the records of stages that the scheduler has forgotten, before `resume` judges what is left.

        It raises ClusterError if a stage's outcome cannot be found out.
        """
        return

    def grace_period(self) -> int:
        """Returns the seconds that `cancel` gives a stage for a last checkpoint, unless it is to end at once."""
        return 0

    def grace_for(self, run: Run) -> int:
        """Returns `grace_period()`, or what the run's checkpoints need if the key of that name is left unset."""
        is_unset = getattr(self.settings, "grace_period", 0) is None
        return max([self.grace_period(), *(stage.resources.grace for stage in run.record.stages if is_unset)])

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        """Asks the cluster for what the plan will need. Changes nothing, and raises nothing."""
        return ()

    def follows_itself(self) -> bool:
        """Returns whether the cluster waits for a `plan.after` on this same back end. If not, the launcher does."""
        return False

    def stays_to_watch(self) -> bool:
        """Returns whether a launch follows the run to its end. Interrupting that leaves the run going."""
        return False

    def every_node(self, gpus_only: bool) -> tuple[int, Mapping[str, Any]]:
        """Returns how many nodes are up, and the settings that put one node of a job on each, for `on-nodes`."""
        raise UsageError(f"on-nodes: {self.name} has no standing nodes. List the step under `node_setup`.")

    def render_sweep(self, sweep: SweepPlan) -> Mapping[str, str]:
        """Returns files for the sweep's folder. With a `submit.sh` among them, `submit_sweep` takes the sweep whole."""
        return {}

    def render_mixed_sweep(self, sweep: SweepPlan, clusters: Sequence["Cluster[Any]"]) -> Mapping[str, str]:
        """Does what `render_sweep` does, for points whose clusters differ. `clusters` has one for each point."""
        return {}

    def submit_sweep(self, folder: Path, secrets: Mapping[str, str]) -> None:
        raise UsageError(f"{self.name} takes a sweep's runs one by one. Remove {folder / 'submit.sh'}.")

    def is_full(self, refusal: Exception) -> bool:
        """Returns whether `submit` was refused for lack of room, which the end of another run may make."""
        return False

    def observe_many(self, runs: Sequence[Run]) -> Sequence[Mapping[str, Observation]]:
        """Observes several runs. Override this and `cancel_many` where one call can serve them all."""
        return [self.observe(run) for run in runs]

    def cancel_many(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self.cancel(run)

    def cancel_finished(self, runs: Sequence[Run]) -> None:
        """Does for the runs of a cancelled sweep that were over already whatever `cancel` does for such a run."""
        return

    def logs(self, run: Run, stage: str, node: int, cursor: Any = None) -> LogChunk:
        """Returns whole lines from `cursor` on, or no text when there is nothing more for now."""
        path, start = records.log_file(run.folder / stage, node), cursor or 0
        if not path.exists():
            return LogChunk("", start)
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES)
        # A progress bar ends its lines with a carriage return alone.
        if len(data) == 2 * CHUNK_BYTES and not data.endswith(b"\n"):
            data = data[: data.rfind(b"\r") + 1] or data
        return LogChunk(data.decode(errors="replace"), start + len(data))

    def fetch(self, run: Run, stages: Sequence[str]) -> None:
        """Copies these stages' records, metrics, logs and outputs to the local run folder, unless files are shared."""
        return

    def leftovers(self, run: Run) -> list[str]:
        """Names the objects that a finished run still has in the cluster, for `clean`."""
        return []

    def remove_leftovers(self, run: Run) -> None:
        """Deletes those objects, once the run folder has the records that they hold. It is safe to repeat."""
        return

    def stored_sizes(self, run: Run, patterns: Sequence[str]) -> dict[str, int] | None:
        """Returns the bytes of each file or folder that matches a glob pattern, where files are not shared.

        Patterns and paths are relative to the run's folder there. None means that it is out of reach.
        """
        return None

    def remove_stored(self, run: Run, paths: Sequence[str]) -> None:
        """Deletes these paths, which `stored_sizes` has returned. It is safe to repeat."""
        raise UsageError(f"`clean` cannot reach the files of {run.folder.name} on {self.name}.")
