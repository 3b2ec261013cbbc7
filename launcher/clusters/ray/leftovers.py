"""Finds and removes the records that Ray still holds of a finished run's jobs."""

import json
from collections.abc import Callable

from launcher.agent import records
from launcher.agent.files import read_json, write_atomically
from launcher.bootstrap.ray.layout import ALIVE
from launcher.clusters.base import Observed
from launcher.clusters.outcomes import keep_outcomes
from launcher.clusters.ray.dashboard import Dashboard
from launcher.clusters.ray.request import job_id_of
from launcher.clusters.ray.sending import feeders_of
from launcher.clusters.whole_sweeps import runs_led_by
from launcher.runs.run import Run

_DRIVERS_FILE = "drivers.json"
"""This file in the run's folder maps a removed job to its driver's node, through which the cluster's copy is read."""


def removed_driver(run: Run, job_id: str) -> str | None:
    node_id: str | None = read_json(run.folder / _DRIVERS_FILE).get(job_id)
    return node_id


def leftovers(dashboard: Dashboard, run: Run) -> list[str]:
    """Returns the ids of the jobs. While its sweep goes on a run has none, since the sweep would submit it again."""
    feeders = list(filter(None, map(dashboard.job, feeders_of(run.folder).values())))
    if not run.job_ids() or any(feeder["status"] in ALIVE for feeder in feeders):
        return []
    rounds = 1 + max(records.round_of(run.folder / stage) for stage in run.stage_names)
    own = filter(None, (dashboard.job(job_id_of(run.record.run_id, number)) for number in range(rounds)))
    jobs = [*own, *(feeders if feeders and runs_led_by(run) else ())]
    return [job["submission_id"] for job in jobs if job["status"] not in ALIVE]


def remove_leftovers(dashboard: Dashboard, run: Run, observe: Callable[[Run], Observed]) -> None:
    if not (job_ids := leftovers(dashboard, run)):
        return
    keep_outcomes(run, observe(run))
    # Why a point never started is known to the sweep's job alone.
    for other in runs_led_by(run)[1:]:
        if any(job_id in feeders_of(other.folder) and not dashboard.job(job_id) for job_id in _ids(other)):
            keep_outcomes(other, observe(other))
    drivers = read_json(run.folder / _DRIVERS_FILE)
    drivers |= {job_id: (dashboard.job(job_id) or {}).get("driver_node_id") for job_id in job_ids}
    write_atomically(run.folder / _DRIVERS_FILE, json.dumps(drivers) + "\n")
    for job_id in job_ids:
        dashboard.delete(job_id)


def _ids(run: Run) -> set[str]:
    return set(run.job_ids().values())
