"""Describes a job's hardware as Ray's resources."""

from launcher.plan import Job
from launcher.settings.kinds import Device


def devices_of(job: Job) -> dict[str, int]:
    """Returns a node's accelerators, as Ray resources."""
    if job.device is Device.TRAINIUM:
        return {"neuron_cores": job.processes_per_node}
    return {"GPU": job.devices_per_node} if job.device is Device.GPU else {}
