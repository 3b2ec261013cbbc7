"""Lists and stops the jobs of many runs. Their states come from the Jobs API and the drivers' board."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from launcher.agent import cancellation, records
from launcher.agent.records import State
from launcher.bootstrap.ray.layout import ALIVE, BOARD, stop_now_uri
from launcher.clusters.base import Observed
from launcher.clusters.errors import RefusalError
from launcher.clusters.listing import final_observation
from launcher.clusters.ray.dashboard import Dashboard
from launcher.clusters.ray.sending import feeders_of
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import ClusterError

_CANCEL_SECONDS = 120
_CUT_SHORT = "is being submitted; if that was cut short, `submit` finishes it"


def list_states(dashboard: Dashboard, runs: Sequence[Run]) -> list[Observed]:
    # The ids first, then the jobs, then the board: each is written before the next, and final once a job has ended.
    ids = [run.job_ids() for run in runs]
    is_whole = [(run.folder / "submitted").exists() for run in runs]
    feeders = {job_id: feeder for run in runs for job_id, feeder in feeders_of(run.folder).items()}
    jobs = _jobs(dashboard, [*ids, feeders] if feeders else ids)
    nodes = {job.get("driver_node_id") for job in jobs.values()}
    names = (name for node in nodes if node for name in dashboard.files(node, f"{BOARD}/*/*"))
    board = {place: State(state) for place, _, state in (name.rpartition(".") for name in names)}

    def stage(run: Run, name: str, job_id: str, is_in: bool) -> Observation | None:
        job, state = jobs.get(job_id), board.get(f"{BOARD}/{job_id}/{name}", State.PENDING)
        if not job and (feeder := jobs.get(feeders.get(job_id, ""))):
            return unfed(run, feeder)
        if not job:
            return None if is_in or run.cancelled else Observation(State.PENDING, _CUT_SHORT)
        if job["status"] == "SUCCEEDED":
            state = State.SUCCEEDED
        if state in (State.SUCCEEDED, State.SKIPPED) or (
            state is State.FAILED and job["status"] != "STOPPED"
        ):
            return final_observation(run, name, state)
        return Observation(state) if state.is_over or job["status"] in ALIVE else Observation(*ending(job))

    return [
        {name: seen for name, job_id in of_run.items() if (seen := stage(run, name, job_id, is_in))}
        for run, of_run, is_in in zip(runs, ids, is_whole, strict=True)
    ]


def unfed(run: Run, feeder: Mapping[str, Any]) -> Observation | None:
    """Returns how a run stands that has no job of its own, from the job of its sweep."""
    if run.cancelled or feeder["status"] == "SUCCEEDED":
        return None
    if feeder["status"] in ALIVE:
        return Observation(State.PENDING, "waits for its turn")
    if feeder.get("driver_exit_code") == records.EXIT_SKIPPED:
        return Observation(State.SKIPPED, "the sweep's shared run did not succeed, and dependency=afterok")
    state, reason = ending(feeder)
    return Observation(state, reason.replace("its Ray job", "its sweep's Ray job", 1))


def withdraw(dashboard: Dashboard, run: Run) -> None:
    """Keeps the run's sweep from submitting it. Ray takes each id once, so either this or that gets it."""
    for job_id, feeder in feeders_of(run.folder).items():
        if not dashboard.job(job_id) and (dashboard.job(feeder) or {}).get("status") in ALIVE:
            try:
                dashboard.submit({"submission_id": job_id, "entrypoint": "echo cancelled; exit 1"})
            except RefusalError:
                if not dashboard.job(job_id):
                    raise


def cancel_sweep(dashboard: Dashboard, runs: Sequence[Run]) -> None:
    """The sweep's own job goes first, or it would answer each point that ends with another."""
    feeders = {feeder: feeder for run in runs for feeder in feeders_of(run.folder).values()}
    _stop(dashboard, [feeders], [])
    cancel(dashboard, runs)


def cancel(dashboard: Dashboard, runs: Sequence[Run]) -> None:
    """Stops the jobs of all runs before it waits for any."""
    _stop(dashboard, [run.job_ids() for run in runs], runs)


def _stop(dashboard: Dashboard, ids: Sequence[Mapping[str, str]], runs: Sequence[Run]) -> None:
    deadline = 0.0
    while alive := [job_id for job_id, job in _jobs(dashboard, ids).items() if job["status"] in ALIVE]:
        deadline = deadline or _prepare_stop(dashboard, runs, alive)
        if time.monotonic() > deadline:
            which = f"{len(alive)} jobs, such as" if len(alive) > 1 else "the job"
            raise ClusterError(f"Ray has not yet stopped {which} {alive[0]}. Cancel again.")
        for job_id in alive:
            dashboard.stop(job_id)
        time.sleep(0.5)


def _prepare_stop(dashboard: Dashboard, runs: Sequence[Run], alive: Collection[str]) -> float:
    """Tells the drivers that are to take no last checkpoint, and returns when all jobs should have stopped."""
    for run in runs:
        if not cancellation.grace_of(run.folder):
            for job_id in set(run.job_ids().values()).intersection(alive):
                dashboard.upload(stop_now_uri(job_id), b"now")
    grace = max((cancellation.grace_of(run.folder) or 0 for run in runs), default=0)
    return time.monotonic() + grace + _CANCEL_SECONDS


def ending(job: Mapping[str, Any]) -> tuple[State, str]:
    """Returns the state and reason of a stage that the driver never saw to its end."""
    if job["status"] == "STOPPED":
        return State.CANCELLED, "its Ray job was stopped"
    last_line = (job.get("message") or "").strip().rpartition("\n")[2].removeprefix("error: ")
    return State.FAILED, f"its Ray job ended: {last_line}"


def _jobs(dashboard: Dashboard, ids: Sequence[Mapping[str, str]]) -> dict[str, dict[str, Any]]:
    wanted = {job_id for of_run in ids for job_id in of_run.values()}
    listed = dashboard.jobs() if wanted and len(ids) > 1 else filter(None, map(dashboard.job, wanted))
    return {job["submission_id"]: job for job in listed if job.get("submission_id") in wanted}
