"""The names that the submitting side and the job's driver agree on."""

CHAIN_FILE = "chain.json"
RUN_ARCHIVE = "run.tar"
PROGRESS_FILE = "progress.json"
BOARD = "launcher-states"
"""In the log folder of the drivers' node: an empty `<job id>/<stage>.<state>`, so that one listing tells all."""

GANG_VARIABLE = "LAUNCHER_GANG"
"""In a RayJob's pods: JSON with `nodes`, `bundle` and `max_restarts`."""


def hurry_uri(job_id: str) -> str:
    """`cancel --now` uploads this package before it stops the job. A stop itself carries no message."""
    return f"gcs://_ray_pkg_{job_id}-now.zip"


def link_name(job_id: str) -> str:
    """Of the link to the run folder, within the log folder of the driver's node."""
    return f"launcher/{job_id}"
