"""Renders the request to the Jobs API, and chain.json, which tells the job's driver what to place."""

from collections.abc import Mapping

from launcher.bootstrap.ray.layout import CHAIN_FILE
from launcher.clusters.base import awaited_jobs
from launcher.clusters.ray.resources import devices_of
from launcher.clusters.ray.settings import RaySettings
from launcher.clusters.ray.submission import REQUEST_FILE
from launcher.plan import Job, Plan
from launcher.rendering import render_template, to_json
from launcher.runs.names import dns_label

_STOP_SECONDS = 75
"""Beside the grace period, the agents get this long between Ray's SIGTERM and SIGKILL to end their processes."""


def bundle(settings: RaySettings, job: Job) -> dict[str, float]:
    return {"CPU": settings.cpus_per_node, **devices_of(job), **settings.resources}


def cluster_folder(settings: RaySettings, plan: Plan) -> str:
    return f"{settings.results_dir.rstrip('/')}/{plan.run_id}" if settings.results_dir else str(plan.run_dir)


def render_request(settings: RaySettings, plan: Plan) -> Mapping[str, str]:
    job_id = dns_label(plan.run_id, 63) + (f"-{plan.round + 1}" if plan.round else "")
    folder = cluster_folder(settings, plan)
    if settings.visit_nodes and not settings.results_dir:
        folder = f"/tmp/launcher-{job_id}"
    chain = {
        "format": 1,
        "address": settings.address,
        "job_id": job_id,
        "folder": folder,
        "python": None if plan.python_is_default else plan.python,
        "dependency": plan.dependency,
        "after": sorted(set(awaited_jobs(plan, "ray"))),
        "after_must_exist": bool(plan.after and not plan.after.run_dir),
        "max_restarts": plan.max_restarts,
        "secrets": [*plan.secrets, *plan.optional_secrets],
        "secrets_uri": f"gcs://_ray_pkg_{job_id}-handover.zip",
        "allow_plaintext_secrets": settings.allow_plaintext_secrets,
        "grace_period": settings.grace_period,
        "visit_nodes": settings.visit_nodes,
        "stages": [
            {
                "name": job.name,
                "nodes": job.nodes,
                "bundle": bundle(settings, job),
                "secrets": [*job.secrets, *job.optional_secrets],
            }
            for job in plan.to_run
        ],
    }
    request = {
        "submission_id": job_id,
        "entrypoint": 'PYTHONPATH="$PWD/runtime.zip:$PYTHONPATH" exec python -m launcher.bootstrap.ray.chain',
        "runtime_env": {
            "working_dir": f"gcs://_ray_pkg_{job_id}.zip",
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(settings.grace_period + _STOP_SECONDS)},
        },
        "metadata": {"job_name": plan.name, "run_dir": folder},
    }
    script = render_template("ray/submit.sh.j2", plan.templates_dir, plan=plan, secrets=plan.secrets)
    return {REQUEST_FILE: to_json(request), CHAIN_FILE: to_json(chain), "submit.sh": script}
