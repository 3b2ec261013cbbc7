"""Gives a job a Ray cluster of its own, on whatever nodes it gets."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.plan import Job, Word
from launcher.settings.kinds import Device
from launcher.stages import commands


def on_ray(job: Job, program: Sequence[Word]) -> Job:
    """Returns the job with the command that runs `program` once, as Ray's driver. Set its nodes and processes first.

    `ray.init()` joins the cluster; `$RAY_NAMESPACE` holds the namespace to give it. Each node offers its share
    of the job's GPUs, and at least one logical CPU for each of `processes_per_node`.
    """
    gpus = job.devices_per_node if job.device is Device.GPU else 0
    node = ("-m", "launcher.agent.ray_node", str(job.processes_per_node), str(gpus))
    return replace(job, command=commands.python((*node, *program)), packages=(*job.packages, "ray"))
