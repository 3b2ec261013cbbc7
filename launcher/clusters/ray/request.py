"""Renders the requests to the Jobs API, and chain.json, which tells a run's driver what to place."""

from collections.abc import Mapping

from launcher.bootstrap import prefetch
from launcher.bootstrap.ray.layout import CHAIN_FILE, FEED_FILE
from launcher.clusters.base import awaited_jobs
from launcher.clusters.prefetch_list import prefetch_list
from launcher.clusters.ray.resources import devices_of
from launcher.clusters.ray.sending import REQUEST_FILE, feeders_of
from launcher.clusters.ray.settings import RaySettings
from launcher.clusters.whole_sweeps import sweep_script
from launcher.plan import Job, Plan, SweepPlan
from launcher.rendering import render_template, to_json
from launcher.runs.names import dns_label

_STOP_SECONDS = 75
"""Beside the grace period, the agents get this long between Ray's SIGTERM and SIGKILL to end their processes."""


def bundle(settings: RaySettings, job: Job) -> dict[str, float]:
    return {"CPU": settings.cpus_per_node or 1, **devices_of(job), **settings.resources}


def _wanted(settings: RaySettings, job: Job) -> dict[str, float]:
    """Returns what the driver adds to the bundle of a large stage, as far as the nodes have it."""
    cpus = 0 if settings.cpus_per_node else job.resources.cpus
    memory = 0 if "memory" in settings.resources else job.resources.memory_gib * 2**30
    return {name: amount for name, amount in (("CPU", cpus), ("memory", memory)) if amount}


def cluster_folder(settings: RaySettings, plan: Plan) -> str:
    return f"{settings.results_dir.rstrip('/')}/{plan.run_id}" if settings.results_dir else str(plan.run_dir)


def job_id_of(run_id: str, resumes: int) -> str:
    return dns_label(run_id, 63) + (f"-{resumes + 1}" if resumes else "")


def _entrypoint(module: str) -> str:
    return f'PYTHONPATH="$PWD/runtime.zip:$PYTHONPATH" exec python -m launcher.bootstrap.ray.{module}'


def render_request(settings: RaySettings, plan: Plan) -> Mapping[str, str]:
    job_id = job_id_of(plan.run_id, plan.round)
    folder = cluster_folder(settings, plan)
    if settings.visit_nodes and not settings.results_dir:
        folder = f"/tmp/launcher-{job_id}"
    listed = prefetch_list(plan, plan.to_run)
    spares_accelerators = listed["hub"] and any(job.hub and devices_of(job) for job in plan.to_run)
    prefetches = bool(settings.prefetch and spares_accelerators)
    grace = settings.grace(max((job.resources.grace for job in plan.to_run), default=0))
    chain = {
        "format": 1,
        "address": settings.address,
        "job_id": job_id,
        "folder": folder,
        "python": None if plan.python_is_default else plan.python,
        "dependency": plan.dependency,
        "after": sorted(set(awaited_jobs(plan, "ray"))),
        "after_feeders": feeders_of(plan.after.run_dir) if plan.after and plan.after.run_dir else {},
        "after_must_exist": bool(plan.after and not plan.after.run_dir),
        "max_restarts": plan.max_restarts,
        "secrets": [*plan.secrets, *plan.optional_secrets],
        "secrets_uri": f"gcs://_ray_pkg_{job_id}-handover.zip",
        "allow_plaintext_secrets": settings.allow_plaintext_secrets,
        "grace_period": grace,
        "visit_nodes": settings.visit_nodes,
        "prefetch": prefetches,
        "sweep": plan.sweep,
        "stages": [
            {
                "name": job.name,
                "needs": plan.edges[job.name],
                "nodes": job.nodes,
                "bundle": bundle(settings, job),
                "wanted": _wanted(settings, job),
                "secrets": [*job.secrets, *job.optional_secrets],
            }
            for job in plan.to_run
        ],
    }
    request = {
        "submission_id": job_id,
        "entrypoint": _entrypoint("chain"),
        "runtime_env": {
            "working_dir": f"gcs://_ray_pkg_{job_id}.zip",
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(grace + _STOP_SECONDS)},
        },
        "metadata": {"job_name": plan.name, "run_dir": folder},
    }
    script = render_template("ray/submit.sh.j2", plan.templates_dir, plan=plan, secrets=plan.secrets)
    files = {REQUEST_FILE: to_json(request), CHAIN_FILE: to_json(chain), "submit.sh": script}
    return files | ({prefetch.FILE: to_json(listed)} if prefetches else {})


def render_sweep(sweep: SweepPlan) -> Mapping[str, str]:
    """Renders the request for the sweep's own job, and feed.json, which tells that job what to submit."""
    job_id = job_id_of(sweep.folder.name, 0)
    feed = {
        "format": 1,
        "dependency": sweep.points[0].dependency,
        "cap": sweep.max_parallel,
        "secrets_uri": f"gcs://_ray_pkg_{job_id}-handover.zip",
        "shared": sweep.shared and sweep.shared.run_id,
        "points": [plan.run_id for plan in sweep.points],
    }
    request = {
        "submission_id": job_id,
        "entrypoint": _entrypoint("feeder"),
        "runtime_env": {"working_dir": f"gcs://_ray_pkg_{job_id}.zip"},
        "metadata": {"job_name": sweep.folder.name},
    }
    return {REQUEST_FILE: to_json(request), FEED_FILE: to_json(feed), "submit.sh": sweep_script("ray", sweep)}
