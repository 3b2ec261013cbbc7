"""The submitting side and the job's driver agree on these names."""

CHAIN_FILE = "chain.json"
RUN_ARCHIVE = "run.tar"
FEED_FILE = "feed.json"
SWEEP_ARCHIVE = "runs.zip"
ALIVE = ("PENDING", "RUNNING")
"""A Ray job with any other status has ended."""
PROGRESS_FILE = "progress.json"
BOARD = "launcher-states"
"""This folder among Ray's logs holds an empty `<job id>/<stage>.<state>` for each stage, so one listing tells all."""

GANG_VARIABLE = "LAUNCHER_GANG"
"""In a RayJob's pods, this holds JSON with `nodes`, `bundle` and `max_restarts`."""


def stop_now_uri(job_id: str) -> str:
    """`cancel --now` uploads this package before it stops the job. A stop itself carries no message."""
    return f"gcs://_ray_pkg_{job_id}-now.zip"


def link_name(job_id: str) -> str:
    """Returns the name of the link to the run folder, within the log folder of the driver's node."""
    return f"launcher/{job_id}"
