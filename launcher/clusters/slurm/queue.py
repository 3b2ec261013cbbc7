"""Asks Slurm about jobs: squeue while it remembers them, then sacct where there is accounting."""

import shutil
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from launcher.agent.records import State
from launcher.runs.status import Observation
from validations.errors import ClusterError

_ENDINGS = {
    "COMPLETED": Observation(State.SUCCEEDED),
    "CANCELLED": Observation(State.CANCELLED, "cancelled in Slurm"),
    "FAILED": Observation(State.FAILED),
    "TIMEOUT": Observation(State.FAILED, "reached its time limit"),
    "DEADLINE": Observation(State.FAILED, "missed its deadline"),
    "OUT_OF_MEMORY": Observation(State.FAILED, "ran out of host memory"),
    "NODE_FAIL": Observation(State.FAILED, "a node failed"),
    "BOOT_FAIL": Observation(State.FAILED, "a node failed to boot"),
    "PREEMPTED": Observation(State.FAILED, "was pre-empted"),
}
_WAITING = {
    "Dependency": "waits for an earlier job",
    "Resources": "waits for free nodes",
    "Priority": "waits behind jobs of higher priority",
    "JobHeldUser": "is held; if a submission was cut short, `submit` finishes it",
    "None": "",
}


@dataclass(frozen=True)
class QueuedJob:
    job_id: str
    name: str
    observation: Observation


def slurm(*command: str) -> str:
    if not shutil.which(command[0]):
        raise ClusterError(f"{command[0]} is not on the PATH. Run this on a login node of the Slurm cluster.")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise ClusterError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def jobs_named(names: Collection[str]) -> list[QueuedJob]:
    """By name, since ids are reused, and squeue fails on an id that it has forgotten. Oldest first."""
    # The name comes last, as it may hold the separator.
    listing = slurm(
        "squeue",
        "--noheader",
        "--all",
        "--array",
        "--states=all",
        "--format=%i|%T|%r|%j",
        f"--name={','.join(names)}",
    )
    rows = (line.split("|", 3) for line in listing.splitlines())
    jobs = [QueuedJob(job_id, name, _observation(state, reason)) for job_id, state, reason, name in rows]
    return sorted(jobs, key=lambda job: int(job.job_id.partition("_")[0]))


def accounted(job_ids: Collection[str]) -> Mapping[str, Observation]:
    """How forgotten jobs ended. Empty on a cluster without accounting."""
    if not job_ids or not shutil.which("sacct"):
        return {}
    from submitit.slurm.slurm import SlurmInfoWatcher

    whole_jobs = {job_id.partition("_")[0] for job_id in job_ids}
    # submitit's own call would pass sacct's complaint about missing accounting on to the user's terminal.
    try:
        table = slurm("sacct", "--parsable2", "--format=JobID,State", f"--jobs={','.join(whole_jobs)}")
    except ClusterError:
        return {}
    states = {
        job_id: row["State"].partition(" ")[0] for job_id, row in SlurmInfoWatcher().read_info(table).items()
    }
    return {job_id: _ENDINGS[state] for job_id, state in states.items() if state in _ENDINGS}


def _observation(state: str, reason: str) -> Observation:
    if state in _ENDINGS:
        return _ENDINGS[state]
    if state in ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"):
        return Observation(State.RUNNING)
    return Observation(State.PENDING, _WAITING.get(reason, f"Slurm says {reason}"))
