"""Defines the interface of a stage, which says what it takes and makes, checks its settings, and fills in a Job."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from launcher.hardware.instance import Instance
from launcher.plan import Artifact, GitCode, Job
from launcher.settings.base import StageSettings
from launcher.settings.kinds import Device
from validations.errors import Fault
from validations.memory.host import HostNeed
from validations.parallelism import counted

__all__ = ["ByDevice", "ByFamily", "Context", "Need", "Stage", "StageClass", "StageSettings"]

S = TypeVar("S", bound=StageSettings)


@dataclass(frozen=True)
class Need:
    """Asks for an input from the nearest earlier stage that makes one of `kinds`.

    Declare it only when the user gave no path. An adapter brings its base model along, as the input `base_model`.
    """

    name: str
    kinds: tuple[Artifact, ...]
    key: str = ""
    """This key, within the stage's settings, takes a path instead. A stage need not have one."""
    optional: bool = False
    folder: str = "output"
    """The input is this folder of the earlier stage: `output` or `checkpoints`."""
    passes_over: tuple[str, ...] = ()
    """The output of these earlier stages is not taken."""


@dataclass(frozen=True)
class Context:
    """Holds what a stage may know of the run around it."""

    name: str
    key: str
    """The stage's settings lie under this key: `recipes` for `training`, and mostly its name otherwise."""
    instance: Instance
    single_machine: bool = False
    sees_these_files: bool = True
    """If true, the job sees just this machine's files: there is no container and no remote cluster."""
    git: GitCode | None = None
    earlier: tuple["Stage[Any]", ...] = ()
    later: Callable[[], Sequence["Stage[Any]"]] = tuple
    """Returns the stages after this one, planned as they would be without it."""
    checks_memory: bool = True
    checks_names: bool = True
    catalogued: Callable[[str], Mapping[str, Any] | None] = lambda name: None
    """Returns the catalogue's entry for the model of this hub name."""
    is_outside: bool = False
    """The stage belongs to `from_run`. It only offers its output."""

    def maker_of(self, kind: Artifact) -> "Stage[Any] | None":
        return next((stage for stage in reversed(self.earlier) if kind in stage.makes()), None)


@dataclass(frozen=True)
class Stage(ABC, Generic[S]):
    settings: S
    context: Context

    settings_model: ClassVar[type[StageSettings]]
    cpu_only: ClassVar[bool] = False
    """If true, the stage asks for no accelerator, whatever the run's `instance_type`."""

    merges_adapters: ClassVar[bool] = False
    """If true, the stage merges an earlier adapter into its base model before it trains."""
    writes_anywhere: ClassVar[bool] = False
    """If true, the stage runs the user's code. When it fails, later stages that read a path are skipped."""
    uses_hub_cache: ClassVar[bool] = False
    """If true, the models and data sets that its settings name on the hub may be fetched before the job."""
    takes_steps: ClassVar[bool] = False
    """Only `Training` and its subclasses set this. Any other stage's forecast is the time of its earlier runs."""

    version: ClassVar[int] = 1
    """Raise this when the stage's results change, so that those of earlier releases are no longer reused."""

    def reads_results_of(self) -> Sequence[str]:
        """Returns the earlier stages that are no input, but whose results it reads if it waits for them."""
        return ()

    def takes(self) -> Sequence[Need]:
        return ()

    def makes(self) -> Sequence[Artifact]:
        return ()

    @property
    def makes_an_adapter(self) -> bool:
        """Returns whether a stage that takes its output needs the base model too."""
        return Artifact.ADAPTER in self.makes()

    def own_model_key(self) -> str | None:
        """Returns the key, if any, that makes the stage train another model than the one before it."""
        return None

    def settled(self) -> Self:
        """Returns this stage with a value in place of each `auto`. The planner checks the result."""
        return self

    def check(self) -> Iterable[Fault]:
        """Yields the faults that no single field shows. `job` is called only if there are none."""
        return ()

    def host_need(self) -> HostNeed | None:
        """Returns what a node needs for the stage's model, if that is known. It is called only if `check` passes."""
        return None

    def run_name(self) -> str | None:
        return self.settings.run.name

    @abstractmethod
    def job(self, base: Job) -> Job:
        """Returns `base` with the command and its shape filled in by `dataclasses.replace`. It has no side effects.

        `base` has the name, instance, time limit, config, inputs, paths read and secrets already.
        """

    def fault(self, key: str, problem: str, cure: str, value: object) -> Fault:
        return Fault(f"{self.context.key}.{key}", problem, cure, value)

    def check_processes(self, key: str, processes: int | None) -> Iterable[Fault]:
        instance = self.context.instance
        if processes and instance.device is not Device.CPU and processes > instance.processes:
            unit = "GPU" if instance.device is Device.GPU else "Neuron core"
            has = counted(instance.processes, unit)
            problem = f"asks for {processes} devices a node, but {instance.name} has {has}"
            cure = f"Use at most {instance.processes}, more nodes, or a larger instance_type"
            yield self.fault(key, problem, cure, processes)


StageClass = type[Stage[Any]]


@dataclass(frozen=True)
class ByFamily:
    """Picks a stage's class by the family in its config choice, which is `llama` in `evaluation=llama/mmlu`."""

    classes: Mapping[str, StageClass]
    default: str = "generic"


@dataclass(frozen=True)
class ByDevice:
    """Picks a stage's class by the device. The classes share one settings model."""

    classes: Mapping[Device, StageClass]


def any_class(serves: StageClass | ByDevice) -> StageClass:
    """Returns a class of the stage, for questions whose answer is the same on every device."""
    return next(iter(serves.classes.values())) if isinstance(serves, ByDevice) else serves
