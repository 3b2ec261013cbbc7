"""Describes what to run, independent of any cluster. Stages make Jobs, and back ends render a Plan."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from launcher.agent.spending import Spend
from launcher.hardware.instance import Instance
from launcher.settings.kinds import Artifact as Artifact
from launcher.settings.kinds import Device
from validations.forecast import Forecast
from validations.memory.verdict import verdict_of

Dependency = Literal["afterany", "afterok"]
Schedule = Literal["chain", "graph"]

_SHARED_MIB_A_PROCESS = 8192
_FOR_SOME_INPUTS = (
    *("accelerate", "bitsandbytes", "ninja", "peft", "protobuf", "sentencepiece"),
    *("pyarrow", "xopen", "zstandard"),
)


@dataclass(frozen=True)
class Variable:
    """Stands for a word of a command that is known only on the node: `$name`, between `prefix` and `suffix`."""

    name: str
    suffix: "str | Variable" = ""
    prefix: str = ""


Word = str | Variable


@dataclass(frozen=True)
class Input:
    """Names a folder that an earlier stage makes. The job finds it in `$LAUNCHER_INPUT_<NAME>`."""

    name: str
    kind: Artifact
    stage: str
    folder: str = "output"

    @property
    def variable(self) -> str:
        return f"LAUNCHER_INPUT_{self.name.upper()}"


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{':ro' if self.read_only else ''}"


@dataclass(frozen=True)
class LocalCode:
    """Names a folder on the submitting machine, which is copied to `<stage>/code` when the run is written."""

    folder: Path
    entry: Path | None = None


@dataclass(frozen=True)
class GitCode:
    """Names a repository that the agent checks out to `<stage>/code`."""

    url: str
    branch: str | None = None
    commit: str | None = None


@dataclass(frozen=True)
class HubItem:
    """Names a repository on the hub, and the part of it that a job reads."""

    name: str
    revision: str | None
    part: Literal["weights", "tokenizer", "data"]
    """The weights come with the config and the tokenizer, and the tokenizer with the config."""


@dataclass(frozen=True)
class Fingerprint:
    """Tells whether two stages make the same result. A stage whose `value` is None is never reused."""

    value: str | None = None
    apart_from_length: str | None = None
    """This leaves out the steps and epochs, so that a longer stage finds a shorter one to go on from."""
    is_exact: bool = True
    """It is false where the stage, or one that it takes from, went on from a checkpoint of other settings."""
    files: Mapping[str, str | None] = field(default_factory=dict)
    """Maps each path that the stage reads to a digest of its files' sizes and times."""
    makers: tuple[str, ...] = ()
    """The work of these stages goes into the result."""
    why_none: str = ""


@dataclass(frozen=True)
class Place:
    """Names a stage of another run, by that run's id and by its folder on the launching machine."""

    run: str
    folder: str
    stage: str


@dataclass(frozen=True)
class Taken:
    """Says where a folder of the run gets its files. agent/adoption.py lists the values of `part`."""

    part: str
    place: Place
    origin: Place | None = None
    """The files were made there, if `place` has only taken them too."""

    def saved(self) -> dict[str, Any]:
        return {**asdict(self.place), "part": self.part, "origin": self.origin and asdict(self.origin)}


@dataclass(frozen=True)
class Outside:
    """Describes a stage of `from_run`, whole, so that this run can be planned again once that one is gone."""

    name: str
    kind: str
    family: str | None
    device: str
    settings: Mapping[str, Any]
    taken: Taken
    fingerprint: Fingerprint


@dataclass(frozen=True)
class Resources:
    """Says what a job asks of each node besides accelerators. Zero leaves it to the cluster, and `cluster.*` wins."""

    cpus: int = 0
    memory_gib: int = 0
    least_memory_gib: int = 0
    """The job cannot run with less."""
    refuses_less: bool = False
    """If true, a back end that knows its nodes to have too little refuses the job."""
    disk_gib: int = 0
    """This holds the job's model, checkpoints and output."""
    grace: int = 0
    """The job needs this many seconds from a warning to a last checkpoint."""

    def exceeds(self, memory_gib: float) -> bool:
        """Returns whether the job is to be refused on a node with that much memory."""
        return self.refuses_less and verdict_of(self.least_memory_gib, memory_gib) == "overflow"


@dataclass(frozen=True)
class Job:
    name: str
    stage_class: str
    instance: Instance
    command: tuple[Word, ...] = ()
    """This runs once on each node. A first word `python` or `torchrun` stands for the job's interpreter."""
    nodes: int = 1
    processes_per_node: int = 1
    time_limit: int | None = None
    """The limit is in seconds."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """This is written to `<stage>/config.yaml`."""
    files: Mapping[str, str] = field(default_factory=dict)
    """These texts are written to the stage's folder, each under its name."""
    env: Mapping[str, str] = field(default_factory=dict)
    default_env: Mapping[str, Word] = field(default_factory=dict)
    """These variables are set only where the node's environment has no value for them."""
    secrets: tuple[str, ...] = ()
    """These variables must reach the job, and their values must not be written to any file."""
    optional_secrets: tuple[str, ...] = ()
    """These are passed like `secrets`, but only if the submitting environment has them."""
    inputs: tuple[Input, ...] = ()
    requires: tuple[str, ...] = ()
    """These earlier stages must have succeeded, since they may write a path that this job reads."""
    reads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Maps a config key to the absolute paths or patterns that it makes the job read."""
    relative_reads: tuple[str, ...] = ()
    """These paths of `reads` were typed relative to this machine's working or home folder."""
    storage: str | None = None
    """If this is set, `output/` and `checkpoints/` lie there, and the stage's folder links to them."""
    code: LocalCode | GitCode | None = None
    packages: tuple[str, ...] = ()
    """The command imports these pip packages. On the default image they are installed when the job starts."""
    optional_packages: tuple[str, ...] = _FOR_SOME_INPUTS
    """Among `packages`, these serve only some models or files. A job that lacks them starts all the same."""
    container: str | None = None
    mounts: tuple[Mount, ...] = ()
    depends_on: tuple[str, ...] = ()
    """Lists all stages that this one waits for, directly or not, in the plan's order."""
    notes: tuple[str, ...] = ()
    """These lines are shown with the plan."""
    warnings: tuple[str, ...] = ()
    records: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Maps a key to data that is checked before submission: the `shape` of its records, and its `source`."""
    model_folders: tuple[str, ...] = ()
    """The paths under these keys of `reads` must hold a model."""
    gated: Mapping[str, str] = field(default_factory=dict)
    """Maps a key to the hub model that it names, if that model needs a token."""
    hub: tuple[HubItem, ...] = ()
    """The job reads these through the hub's cache, which a back end may fill beforehand."""
    show_log: bool = False
    """If true, what the job prints is its result, and a launch in the foreground shows it."""
    fingerprint: Fingerprint = Fingerprint()
    resources: Resources = Resources()
    fewer_nodes: tuple[int, ...] = ()
    """The job can also run on these numbers of nodes, the largest first."""
    dollars_per_hour: float | None = None
    """An hour on one of its nodes costs this much, if that is known."""
    forecast: Forecast | None = None

    @property
    def device(self) -> Device:
        return self.instance.device

    @property
    def devices_per_node(self) -> int:
        """Returns how many GPUs or Trainium chips to ask the scheduler for."""
        wanted = math.ceil(self.processes_per_node / self.instance.cores_per_device)
        return min(wanted, self.instance.device_count)

    @property
    def shared_memory_mib(self) -> int:
        """Returns the size of /dev/shm, where a back end sets one. Only what is written there takes memory."""
        wanted = _SHARED_MIB_A_PROCESS * self.processes_per_node
        return min(wanted, (self.instance.memory_mib or 2 * wanted) // 2)

    @property
    def needed_packages(self) -> tuple[str, ...]:
        """Returns the packages that the job checks before one of our workloads. Other programs are not checked."""
        modules = {word for word in self.command if str(word).startswith("launcher.workloads.")}
        if not modules - {"launcher.workloads.cluster_check"}:
            return ()
        return ("pydantic", "pyyaml", *(name for name in self.packages if name not in self.optional_packages))

    def is_mounted(self, path: str) -> bool:
        return any(PurePosixPath(path).is_relative_to(mount.target) for mount in self.mounts)

    def on_host(self, path: str) -> str:
        """Returns where a path of the job's container lies outside it."""
        for mount in sorted(self.mounts, key=lambda mount: -len(mount.target)) if self.container else ():
            if PurePosixPath(path).is_relative_to(mount.target):
                return str(PurePosixPath(mount.source, PurePosixPath(path).relative_to(mount.target)))
        return path


@dataclass(frozen=True)
class After:
    """Names what the stages wait for before any starts: an earlier run, or a job in the scheduler."""

    job_ids: tuple[str, ...]
    run_dir: Path | None = None
    cluster: str | None = None
    """Names the back end of that run. A job without a run is on the plan's own back end."""


@dataclass(frozen=True)
class Budget:
    """Limits what all stages spend together, and in a sweep all its runs."""

    hours: float | None
    dollars: float | None
    grace: int | None = None
    """A program gets this many seconds for its last checkpoint. By default 5 minutes, or what a large one needs."""
    unmetered: Spend = field(default_factory=Spend)
    """This was spent before a resume brought the budget."""


@dataclass(frozen=True)
class Cohort:
    """Names the runs of a sweep that are launched or resumed together, and whose ends make one message."""

    name: str
    points: int
    is_point: bool = True
    """This is false for the run of the shared stages."""


@dataclass(frozen=True)
class Plan:
    name: str
    """This is the name as the user wrote it, for display."""
    run_id: str
    """This names the run's folder. It is `name` made safe for a path, plus five random characters."""
    run_dir: Path
    jobs: tuple[Job, ...]
    python: str
    """This interpreter starts the agent, as `<python> runtime.zip <stage folder>`."""
    python_is_default: bool = True
    """If true, `pre_script` may give the command another interpreter by activating an environment."""
    install_packages: bool = False
    requirements: tuple[str, ...] = ()
    install_stack: bool = False
    """If true, each job's `packages` are installed with the requirements."""
    dependency: Dependency = "afterany"
    after: After | None = None
    pre_script: tuple[str, ...] = ()
    post_script: tuple[str, ...] = ()
    max_restarts: int = 0
    hang_timeout: int | None = None
    round: int = 0
    """Counts how often the run has been resumed."""
    kept: frozenset[str] = frozenset()
    """These stages have succeeded already, before the last `resume` or in another run, and take no job."""
    templates_dir: str | None = None
    sweep: str | None = None
    """Names the folder of the sweep that this run is part of."""
    borrowed: Mapping[str, str] = field(default_factory=dict)
    """Maps each stage that ran once for a whole sweep to the id of the run that has its output."""
    taken: Mapping[str, Taken] = field(default_factory=dict)
    """Says, by folder, what comes from other runs: reused stages, inputs, and checkpoints to go on from."""
    outside: tuple[Outside, ...] = ()
    outcomes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Holds the record with which each reused stage ended."""
    commits_from: Path | None = None
    """Hub models stay at the commits that the run in this folder has noted."""
    hub_as_of: str | None = None
    """Those commits are the hub's at this time."""
    budget: Budget | None = None
    webhooks: tuple[str, ...] = ()
    """These secrets of every job hold the URLs of `notify`."""
    mail: tuple[str, ...] = ()
    """These are its mail addresses."""
    cohort: Cohort | None = None

    @property
    def to_run(self) -> tuple[Job, ...]:
        return tuple(job for job in self.jobs if job.name not in self.kept)

    @property
    def edges(self) -> dict[str, tuple[str, ...]]:
        """Returns each stage that is to run, with those among them that it waits for."""
        return {job.name: tuple(n for n in job.depends_on if n not in self.kept) for job in self.to_run}

    @property
    def highest_price(self) -> float:
        return max(job.dollars_per_hour or 0.0 for job in self.jobs)

    @property
    def secrets(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for job in self.jobs for name in job.secrets))

    @property
    def optional_secrets(self) -> tuple[str, ...]:
        names = (name for job in self.jobs for name in job.optional_secrets)
        return tuple(dict.fromkeys(name for name in names if name not in self.secrets))


@dataclass(frozen=True)
class SweepPlan:
    folder: Path
    max_parallel: int | None
    shared: Plan | None
    """This run holds the stages that all points have in common."""
    points: tuple[Plan, ...]
