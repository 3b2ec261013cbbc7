"""Asks Slurm about nodes, and about jobs: squeue while it remembers them, then sacct where there is accounting."""

import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from launcher.agent import records
from launcher.agent.notices import notices_for
from launcher.agent.records import State
from launcher.clusters.machine import Machine
from launcher.clusters.slurm.settings import SlurmSettings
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
    "BeginTime": "waits for its start time; after a requeue, that is some two minutes",
    "None": "",
}
_AWAY = re.compile("Unable to contact slurm controller|Socket timed out|Zero Bytes were|Transport endpoint")
_PAUSES = (1, 2, 4, 0)
ALIVE = "alive"
_ALIVE_SECONDS = 30
"""job.sbatch touches the file `alive` every five seconds, and removes it at its end."""
UNLISTED = Observation(State.RUNNING, "Slurm does not list the job, but it still gives signs of life")


@dataclass(frozen=True)
class QueuedJob:
    job_id: str
    name: str
    observation: Observation


def slurm(machine: Machine, *command: str) -> str:
    for pause in _PAUSES:
        done = machine.run(command)
        if not done.status:
            return done.output
        if not _AWAY.search(done.errors):
            break
        time.sleep(pause)
    if not machine.has(command[0]):
        raise ClusterError(
            f"{command[0]} is not on the PATH {machine.where}. Use a login node of the Slurm cluster, or cluster.ssh."
        )
    raise ClusterError(f"{command[0]} failed: {done.errors.strip()}")


def jobs_named(machine: Machine, names: Collection[str]) -> list[QueuedJob]:
    """Lists jobs by name, oldest first. Ids are reused, and squeue fails on one that it has forgotten."""
    # The name comes last, as it may hold the separator.
    listing = slurm(
        machine,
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


def accounted(machine: Machine, job_ids: Collection[str]) -> Mapping[str, Observation]:
    """Returns how forgotten jobs ended, or nothing on a cluster without accounting."""
    if not job_ids or not machine.has("sacct"):
        return {}
    from submitit.slurm.slurm import SlurmInfoWatcher

    whole_jobs = {job_id.partition("_")[0] for job_id in job_ids}
    # submitit's own call would pass sacct's complaint about missing accounting on to the user's terminal.
    try:
        table = slurm(
            machine, "sacct", "--parsable2", "--format=JobID,State", f"--jobs={','.join(whole_jobs)}"
        )
    except ClusterError:
        return {}
    states = {
        job_id: row["State"].partition(" ")[0] for job_id, row in SlurmInfoWatcher().read_info(table).items()
    }
    return {job_id: _ENDINGS[state] for job_id, state in states.items() if state in _ENDINGS}


def noticed(stage_dir: Path) -> Observation | None:
    """Returns how a forgotten job ended, if Slurm ended it: job.sbatch leaves a notice."""
    record = records.read_record(stage_dir) or {}
    if not record.get("attempts") or record["state"] == State.PENDING:
        return None
    for words in notices_for(record["attempts"][-1].get("job", ""), stage_dir / "notices"):
        if words[:1] == ["ended"]:
            return _ENDINGS["TIMEOUT" if "TimeLimit" in words else "CANCELLED"]
    return None


def gives_signs_of_life(stage_dir: Path) -> bool:
    try:
        return abs(time.time() - (stage_dir / ALIVE).stat().st_mtime) < _ALIVE_SECONDS
    except OSError:
        return False


def _observation(state: str, reason: str) -> Observation:
    if state in _ENDINGS:
        return _ENDINGS[state]
    if state in ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"):
        return Observation(State.RUNNING)
    return Observation(State.PENDING, _WAITING.get(reason, f"Slurm says {reason}"))


_TAKING_JOBS = ("idle", "mixed", "allocated", "completing", "planned")


def every_node(
    machine: Machine, settings: SlurmSettings, gpus_only: bool
) -> tuple[int, Mapping[str, object]]:
    """Returns the partition's nodes that `on-nodes` can reach. Those that are down, drained or off are left out."""
    partitions = slurm(machine, "sinfo", "--noheader", "--format=%P").split()
    partition = settings.partition or next((name[:-1] for name in partitions if name.endswith("*")), "")
    only = [f"--nodes={','.join(settings.nodelist)}"] if settings.nodelist else []
    rows = slurm(
        machine, "sinfo", "--noheader", "--Node", f"--partition={partition}", *only, "--format=%N|%T|%G"
    )
    excluded = (
        slurm(machine, "scontrol", "show", "hostnames", ",".join(settings.exclude))
        if settings.exclude
        else ""
    )
    names = {
        name: None
        for name, state, gres in (row.split("|") for row in rows.split())
        if state.rstrip("+-") in _TAKING_JOBS
        and name not in excluded.split()
        and ("gpu" in gres or not gpus_only)
    }
    return len(names), {"nodelist": list(names), "cpu_partition": None}
