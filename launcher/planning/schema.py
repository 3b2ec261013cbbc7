"""Defines the top-level keys, and the typed config that validation produces."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from launcher.clusters.base import Cluster
from launcher.hardware.catalogue import InstanceDescription
from launcher.plan import Dependency, Schedule
from launcher.planning.receivers import Receivers
from launcher.settings.base import StageSettings
from launcher.settings.dotted import is_under
from launcher.settings.requirements import Requirements
from launcher.stages.base import ByDevice, StageClass
from launcher.stages.node_setup import AnyStep
from validations.secret_forms import environment_secrets, find_secrets, is_secret_name, is_secret_value
from validations.secrets import GitToken, Secret
from validations.types import AbsolutePath, Duration, EnvName, Items, Line, Settings, Text

_SET_BY_THE_LAUNCHER = {"NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"}
_SET_BY_BASH = {"BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID"}


def _settable(name: str) -> str:
    if name in _SET_BY_THE_LAUNCHER | _SET_BY_BASH:
        setter = "bash" if name in _SET_BY_BASH else "the launcher"
        raise ValueError(f"is set on each node by {setter}. Remove it")
    return name


def _mount(text: str) -> str:
    if not re.fullmatch(r"[^:,]+(:/[^:,]*)?(:r[ow])?", text):
        raise ValueError(
            "is not a mount. Write /source, /source:/target or /source:/target:ro, with no commas"
        )
    return text


def _not_an_option(text: str) -> str:
    if text.startswith("-"):
        raise ValueError("cannot start with a dash")
    return text


def _by_type(prices: object) -> object:
    """Joins the names that `prices.p5.48xlarge=40` has split at their dots."""
    if not isinstance(prices, dict):
        return prices
    joined: dict[str, object] = {}
    for name, price in prices.items():
        inner = _by_type(price)
        joined |= {f"{name}.{k}": v for k, v in inner.items()} if isinstance(inner, dict) else {name: price}
    return {str(name).lower(): price for name, price in joined.items() if price is not None}


Name = Annotated[Line, AfterValidator(_not_an_option)]


class GitSettings(Settings):
    repo_url_or_path: Name | None = None
    """The repository that holds your script. Each job checks it out."""
    branch: Name | None = None
    """A branch or tag. A launch pins it to the commit that it names at that moment."""
    commit: Name | None = None
    """A commit; wins over `branch`."""
    token: GitToken = None
    """For a private repository over HTTPS. A secret."""


class SweepSettings(Settings):
    max_parallel: PositiveInt | None = None
    """With `-m`, the most points that run at a time. By default no cap; on `local`, 1; on `ray`, 32."""
    samples: PositiveInt | None = None
    """With `-m`, draw this many points at random, in place of every combination. An `interval` needs it."""
    seed: NonNegativeInt = 0
    """Decides the draws of `samples`."""


class BudgetSettings(Settings):
    hours: PositiveFloat | None = None
    """Checkpoint and stop once all stages, of all points in a sweep, have held their nodes for this many hours."""
    dollars: PositiveFloat | None = None
    """The same for what those nodes cost, at `prices`. See docs/budget.md."""


class LaunchSettings(Settings):
    stages: Items[Line] | None = None
    """The stages to run, in order; `evaluation@before` names one. By default `[training]`."""
    instance_type: Line | None = None
    """An AWS type (`p5.48xlarge`), a plain shape (`h100x8`, `a100-80gx4`) or `cpu`."""
    instance: InstanceDescription = InstanceDescription()
    prices: Annotated[dict[Line, NonNegativeFloat], BeforeValidator(_by_type)] = Field(default_factory=dict)
    """Dollars an hour for a whole node, in place of EC2's list prices: by instance type, `cpu` or `local`."""
    base_results_dir: AbsolutePath = Field("./results", validate_default=True)
    """Where run folders go."""
    container: Name | None = None
    """The job's image."""
    container_mounts: Items[Annotated[Line, AfterValidator(_mount)]] = ()
    """Each `/source`, `/source:/target` or `/source:/target:ro`."""
    python: Name | None = None
    """The job's interpreter. By default the launcher's own, or `python3` in a container."""
    requirements: Requirements = ()
    """Packages for every job, or files that list them. Each distinct set is installed once, for all runs and nodes."""
    install_stack: bool = False
    """Also install, in that way, the tested versions of the packages that each stage needs."""
    env_vars: dict[Annotated[EnvName, AfterValidator(_settable)], Text | None] = Field(default_factory=dict)
    """Variables for every job. One whose name or value is that of a secret is handled as one."""
    not_secret: Items[Line] = ()
    """Keys whose values only look like secrets, and may be written to the run's files."""
    permissions: Literal["sources", "umask"] = "sources"
    """`sources` closes the run to whoever cannot read its code and data; `umask` leaves that to your umask."""
    git: GitSettings = GitSettings()
    pre_script: Items[Text] = ()
    """Shell lines before the command in `run.sh`, such as `module load cuda`."""
    post_script: Items[Text] = ()
    """Shell lines after the command, however it ended. `$status` holds its exit status."""
    node_setup: Items[AnyStep] = ()
    """Steps that run once on each node before a stage. See docs/node-setup.md."""
    after: Line | None = None
    """A run (folder or name) or a job id that the first stage waits for."""
    from_run: Line | None = None
    """A run whose outputs serve as the inputs that no stage here makes. Of a sweep, its best point."""
    reuse: bool = False
    """Take the result of any finished stage in `base_results_dir` that has the same fingerprint, and run no job."""
    schedule: Schedule = "chain"
    """`chain` runs the stages in turn. With `graph`, each waits only for those that it takes from or `needs`."""
    dependency: Dependency = "afterany"
    """`afterany` releases every stage, to be skipped if it lacks an input; `afterok` stops at a failure."""
    max_restarts: NonNegativeInt = 3
    """Restarts of a stage after a crash. A fault that repeats with no progress stops sooner."""
    hang_timeout: Duration | None = None
    """How long a stage may make no progress before its stacks are logged and it restarts; by default 20m.
    Once set, it also holds for a script that sends no heartbeats. It bounds the wait on a full disk too.
    See docs/resuming.md."""
    budget: BudgetSettings = BudgetSettings()
    notify: Receivers = ()
    """Webhooks to tell when the run ends, fails, heals itself or meets its budget; each is a secret. On Slurm also mail
    addresses. See docs/notify.md."""
    templates_dir: AbsolutePath | None = None
    """A folder of Jinja2 templates that replace ours of the same name."""
    sweep: SweepSettings = SweepSettings()
    skip_checks: Items[Literal["memory", "names", "paths", "data", "token", "python"]] = ()
    """Checks that are not to refuse this launch. See docs/fit.md."""
    dry_run: bool = False
    """Write the run and print the plan; submit nothing."""
    json_output: bool = Field(False, alias="json")
    """Print the run's record as one line of JSON, and nothing else on standard output."""

    @property
    def plain_env(self) -> dict[str, str]:
        return {k: v for k, v in self.env_vars.items() if v is not None and not self._is_secret(k, v)}

    @property
    def secret_env(self) -> list[Secret]:
        return [Secret(k, v) for k, v in self.env_vars.items() if v and self._is_secret(k, v)]

    def _is_secret(self, name: str, value: str) -> bool:
        if is_under(f"env_vars.{name}", self.not_secret):
            return False
        is_named = is_secret_name(name) or is_secret_value(name, value)
        return is_named or bool(find_secrets(value, environment_secrets()))


@dataclass(frozen=True)
class StageConfig:
    name: str
    key: str
    serves: StageClass | ByDevice
    settings: StageSettings
    family: str | None = None
    kind: str = ""
    """Names the stage's entry in the registry, which is `evaluation` for `evaluation@before`."""
    relative_paths: frozenset[str] = frozenset()
    """The section's texts become these paths if they are taken as relative to the working or home folder."""
    notes: tuple[str, ...] = ()
    """These say what one of the section's keys has displaced, or what a translation has left out."""


@dataclass(frozen=True)
class Config:
    launch: LaunchSettings
    cluster_name: str
    cluster: Cluster[Any]
    stages: tuple[StageConfig, ...]
    choices: Mapping[str, str | None]
    warnings: tuple[str, ...] = ()
    typed: frozenset[str] = frozenset()
    """These dotted keys were set on the command line."""
    stored_secrets: tuple[str, ...] = ()
    """At a resume, this has a warning for each secret that the run's files hold in clear already."""

    def secrets(self) -> list[Secret]:
        sections = (self.launch, self.cluster.settings, *(stage.settings for stage in self.stages))
        return [*self.launch.secret_env, *(secret for section in sections for secret in secrets_in(section))]


def secrets_in(settings: Settings) -> list[Secret]:
    return [value for _, value in settings.leaves() if isinstance(value, Secret)]
