"""What to run, with no word of any cluster. Stages make Jobs; back ends render a Plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from launcher.hardware.instance import Instance
from launcher.settings.kinds import Artifact as Artifact
from launcher.settings.kinds import Device

Dependency = Literal["afterany", "afterok"]


@dataclass(frozen=True)
class Variable:
    """A word of a command that is known only on the node: `$name`, then literal text."""

    name: str
    suffix: str = ""


Word = str | Variable


@dataclass(frozen=True)
class Input:
    """A folder that an earlier stage makes. The job finds it in `$LAUNCHER_INPUT_<NAME>`."""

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
    """A folder on the submitting machine, copied to `<stage>/code` when the run is written."""

    folder: Path
    entry: Path | None = None


@dataclass(frozen=True)
class GitCode:
    """A repository that the agent checks out to `<stage>/code`."""

    url: str
    branch: str | None = None
    commit: str | None = None


@dataclass(frozen=True)
class Job:
    name: str
    stage_class: str
    instance: Instance
    command: tuple[Word, ...] = ()
    """Runs once on each node. The words `python` and `torchrun` at its start mean the job's interpreter."""
    nodes: int = 1
    processes_per_node: int = 1
    time_limit: int | None = None
    """Seconds."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Becomes `<stage>/config.yaml`."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Further files for the stage's folder, by name."""
    env: Mapping[str, str] = field(default_factory=dict)
    default_env: Mapping[str, Word] = field(default_factory=dict)
    """Set only where the node's environment has no value already."""
    secrets: tuple[str, ...] = ()
    """Variables that must reach the job, and must stand in no file."""
    optional_secrets: tuple[str, ...] = ()
    """Likewise, but only if the submitting environment has them."""
    inputs: tuple[Input, ...] = ()
    requires: tuple[str, ...] = ()
    """Earlier stages that must have succeeded, since they may write a path that this job reads."""
    reads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Absolute paths or patterns that the job reads, by the key that names them."""
    storage: str | None = None
    """Where `output/` and `checkpoints/` lie if not in the stage's folder, which then links to them."""
    code: LocalCode | GitCode | None = None
    packages: tuple[str, ...] = ()
    """What the command imports, as pip names. Installed at start on the default image."""
    container: str | None = None
    mounts: tuple[Mount, ...] = ()
    depends_on: tuple[str, ...] = ()
    """Every earlier stage."""
    notes: tuple[str, ...] = ()
    """Shown with the plan."""
    warnings: tuple[str, ...] = ()
    records: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Data to look into before submission, by its key: the name of its `shape`, and its `source` settings."""
    model_folders: tuple[str, ...] = ()
    """The keys of `reads` whose paths must hold a model."""
    gated: Mapping[str, str] = field(default_factory=dict)
    """Hub models that need a token, by the key that names them."""
    show_log: bool = False
    """Whether what it prints is its result, so that a launch in the foreground shows it."""

    @property
    def device(self) -> Device:
        return self.instance.device

    @property
    def devices_per_node(self) -> int:
        """GPUs or Trainium chips to ask the scheduler for."""
        wanted = math.ceil(self.processes_per_node / self.instance.cores_per_device)
        return min(wanted, self.instance.device_count)


@dataclass(frozen=True)
class After:
    """What the first stage waits for: an earlier run, or a job in the scheduler."""

    job_ids: tuple[str, ...]
    run_dir: Path | None = None
    cluster: str | None = None
    """The back end of that run. A bare job is in the plan's own."""


@dataclass(frozen=True)
class Plan:
    name: str
    """As the user wrote it, for display."""
    run_id: str
    """The folder's name: `name` made safe, plus five random characters."""
    run_dir: Path
    jobs: tuple[Job, ...]
    python: str
    """The interpreter that starts the agent: `<python> runtime.zip <stage folder>`."""
    python_is_default: bool = True
    """If so, `pre_script` may replace it for the command, by activating an environment."""
    install_packages: bool = False
    dependency: Dependency = "afterany"
    after: After | None = None
    pre_script: tuple[str, ...] = ()
    post_script: tuple[str, ...] = ()
    max_restarts: int = 0
    hang_timeout: int | None = None
    round: int = 0
    """How often the run has been resumed."""
    kept: frozenset[str] = frozenset()
    """The stages that succeeded before the last `resume`, and do not run again."""
    templates_dir: str | None = None
    sweep: str | None = None
    """The folder's name of the sweep that this run is part of."""
    borrowed: Mapping[str, str] = field(default_factory=dict)
    """Stages that ran once for a whole sweep, each with the id of the run beside this one that has its output."""

    @property
    def to_run(self) -> tuple[Job, ...]:
        return tuple(job for job in self.jobs if job.name not in self.kept)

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
    """The stages that all points have in common."""
    points: tuple[Plan, ...]
