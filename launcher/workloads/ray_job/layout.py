"""The names that the submitting side and the job's driver agree on."""

from launcher.hardware.instance import Device
from launcher.plan import Job

CHAIN_FILE = "chain.json"
RUN_ARCHIVE = "run.tar"
PROGRESS_FILE = "progress.json"
BOARD = "launcher-states"
"""In the log folder of the drivers' node: an empty `<job id>/<stage>.<state>`, so that one listing tells all."""

GANG_VARIABLE = "LAUNCHER_GANG"
"""In a RayJob's pods: JSON with `nodes`, `bundle` and `max_restarts`."""


def devices_of(job: Job) -> dict[str, int]:
    """A node's accelerators, as Ray resources."""
    if job.device is Device.TRAINIUM:
        return {"neuron_cores": job.processes_per_node}
    return {"GPU": job.devices_per_node} if job.device is Device.GPU else {}


def hurry_uri(job_id: str) -> str:
    """`cancel --now` uploads this package before it stops the job. A stop itself carries no message."""
    return f"gcs://_ray_pkg_{job_id}-now.zip"


def link_name(job_id: str) -> str:
    """Of the link to the run folder, within the log folder of the driver's node."""
    return f"launcher/{job_id}"
