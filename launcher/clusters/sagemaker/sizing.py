"""Chooses a stage's disk, and the type of a CPU host, where the user has named none."""

import math
import re
from collections.abc import Iterator

from launcher.clusters.sagemaker.settings import KEY, JobsConfig
from launcher.plan import Job
from validations.errors import Fault
from validations.memory.verdict import verdict_of

HAS_NVME = re.compile(r"ml\.(g|trn|i|p[4-9]|p3dn|[a-z]\d[a-z]*d)")

_CPU_TYPES_GIB = {"m5.2xlarge": 32, "m5.4xlarge": 64, "m5.12xlarge": 192, "m5.24xlarge": 384}
_USUAL_VOLUME = 100
_LARGEST_VOLUME = 16384
_FOR_THE_FILE_SYSTEM = 1.1


def instance_type_of(config: JobsConfig, job: Job) -> str:
    name = job.instance.name
    if name == "cpu":
        name = (config.cpu_instance_type or _cpu_type(job)).lower()
    return f"ml.{name.removeprefix('ml.')}"


def _cpu_type(job: Job) -> str:
    """Takes a larger type only for memory that the stage cannot do without, since each type has its own quota."""
    least = job.resources.least_memory_gib or 0
    enough = (name for name, gib in _CPU_TYPES_GIB.items() if verdict_of(least, gib) == "fits")
    return next(enough, [*_CPU_TYPES_GIB][-1])


def volume_size(config: JobsConfig, job: Job) -> int:
    """NVMe disks have a fixed size, and SageMaker refuses a request for more."""
    if config.volume_size or HAS_NVME.match(instance_type_of(config, job)):
        return config.volume_size or _USUAL_VOLUME
    return min(_USUAL_VOLUME + math.ceil(_FOR_THE_FILE_SYSTEM * job.resources.disk_gib), _LARGEST_VOLUME)


def check_memory(config: JobsConfig, job: Job) -> Iterator[Fault]:
    name = instance_type_of(config, job)
    gib = _CPU_TYPES_GIB.get(name.removeprefix("ml."))
    if gib and job.resources.exceeds(gib):
        problem = f"{job.name} needs {job.resources.least_memory_gib} GiB of memory, and {name} has {gib} GiB"
        cure = "Name a type with more. To launch all the same, add skip_checks=memory"
        yield Fault(f"{KEY}.cpu_instance_type", problem, cure)
