"""Holds a stage's need of host memory against its node, and turns that need into what its job asks for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launcher.plan import Job, Resources
from launcher.settings.kinds import Device
from launcher.stages.base import Stage
from validations.errors import Fault
from validations.memory.host import GIB, HostNeed
from validations.memory.verdict import Verdict, format_bytes, verdict_of

_FEWEST_PARAMETERS = 10**9
"""A smaller model does with what a cluster gives unasked."""
_HEADROOM = 1.25
_SPARE_BYTES = 2 * GIB
"""The agent, the data and the libraries' caches come on top of the estimate."""
_MEMORY_SHARE = 0.75
_CPU_SHARE = 0.5
"""A job asks for at most these shares of its part of a node, since the system and its daemons hold some."""
_CPUS_A_DEVICE = 4
_CPUS_WITHOUT_DEVICES = 8
_LONGEST_GRACE = 3600


@dataclass(frozen=True)
class HostFit:
    need: HostNeed
    capacity: int | None
    """The node has this many bytes."""

    @classmethod
    def of(cls, stage: Stage[Any]) -> "HostFit | None":
        need, mib = stage.host_need(), stage.context.instance.memory_mib
        return cls(need, mib and mib * 2**20) if need and need.certain else None

    @property
    def least(self) -> int:
        return sum(self.need.certain.values())

    @property
    def parts(self) -> dict[str, int]:
        """Returns the bytes at the peak, with a checkpoint's copy unless the node is known to lack the room."""
        parts, staged = self.need.certain | self.need.likely, self.need.staged
        if self.capacity is None or self.least + 2 * staged <= self.capacity:
            parts["checkpoint copy"] = staged
        return {name: size for name, size in parts.items() if size}

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.least, self.capacity)

    @property
    def arithmetic(self) -> str:
        terms = " + ".join(f"{format_bytes(size)} for {name}" for name, size in self.need.certain.items())
        return f"{terms} = {format_bytes(self.least)}"


def overflows_its_host(stage: Stage[Any]) -> bool:
    fit = HostFit.of(stage)
    return fit is not None and fit.verdict == "overflow"


def host_refusals(stage: Stage[Any]) -> Iterator[Fault]:
    """Leaves this machine's CPUs to `submit`, so that a dry run shows any recipe on any laptop.

    Training on CPUs has its warning from the estimate of the device.
    """
    context = stage.context
    if not context.checks_memory or (context.single_machine and context.instance.device is Device.CPU):
        return
    if (fit := HostFit.of(stage)) and fit.verdict == "overflow" and not fit.need.trains_on_cpus:
        problem = (
            f"does not fit in host memory: a node needs {fit.arithmetic}, "
            f"and {context.instance.name} has {format_bytes(fit.capacity or 0)}"
        )
        cure = "Choose an instance_type with more; the verb `fit` shows what else fits"
        yield Fault(context.key, problem, f"{cure}. To launch all the same, add skip_checks=memory")


def resources_for(stage: Stage[Any], job: Job) -> Resources:
    """Returns what each node of the job asks for. It keeps what the stage has set, if it has no large model."""
    need, instance = stage.host_need(), job.instance
    if need is None or need.parameters < _FEWEST_PARAMETERS:
        return job.resources
    grace = min(need.stop_seconds, _LONGEST_GRACE)
    if not need.certain:
        return Resources(grace=grace)
    least = sum(need.certain.values())
    memory = _HEADROOM * (least + sum(need.likely.values())) + _SPARE_BYTES
    cpus = _CPUS_A_DEVICE * job.devices_per_node or max(_CPUS_WITHOUT_DEVICES, 2 * job.processes_per_node)
    share = job.devices_per_node / instance.device_count if instance.device_count else 1
    if instance.vcpus:
        cpus = max(1, min(cpus, int(_CPU_SHARE * share * instance.vcpus)))
    if instance.memory_mib:
        whole = _MEMORY_SHARE * instance.memory_mib * 2**20
        if memory + 2 * need.staged <= share * whole:
            memory += 2 * need.staged
        memory = min(memory, max(share * whole, _HEADROOM * least), whole)
    return Resources(
        cpus=cpus,
        memory_gib=max(1, int(memory / GIB)),
        least_memory_gib=math.ceil(least / GIB),
        refuses_less=stage.context.checks_memory,
        disk_gib=math.ceil(need.disk / GIB),
        grace=grace,
    )
