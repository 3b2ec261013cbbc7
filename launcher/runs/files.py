"""Renders the files that are the same on every cluster: each stage's run.sh, config.yaml and job.json."""

import os
import sys
from dataclasses import asdict
from typing import Any

from launcher.agent.adoption import CHECKPOINTS
from launcher.agent.spec import SPEC_FILE, JobSpec
from launcher.plan import GitCode, Job, Plan
from launcher.rendering import render_template, to_json, to_yaml
from launcher.settings.kinds import Device
from validations.errors import UsageError

_GRACE_SECONDS = 300


def stage_files(plan: Plan) -> dict[str, str]:
    """Returns the text of each file by its path within the run folder."""
    files: dict[str, str] = {}
    for job in plan.jobs:
        own = {
            "run.sh": _run_script(plan, job),
            "config.yaml": to_yaml(job.config),
            SPEC_FILE: _spec(plan, job),
        }
        if plan.requirements or plan.install_stack:
            own |= _requirements(plan, job, own["run.sh"])
        files |= {f"{job.name}/{name}": text for name, text in {**own, **job.files}.items()}
    return files


def _run_script(plan: Plan, job: Job) -> str:
    # The default interpreter is found through PATH, so that `conda activate` in pre_script replaces it.
    python_dir, name = os.path.split(plan.python)
    python = name if plan.python_is_default else plan.python
    command = (python, *job.command[1:]) if job.command[0] == "python" else job.command
    return render_template(
        "run.sh.j2",
        plan.templates_dir,
        plan=plan,
        job=job,
        python=python,
        python_dir=python_dir,
        command=command,
    )


def _packages(job: Job) -> list[str]:
    # A Neuron image's torch goes with its torch-neuronx, and must not give way to the pinned one.
    return [name for name in job.packages if name != "torch" or job.device is not Device.TRAINIUM]


def _requirements(plan: Plan, job: Job, run_script: str) -> dict[str, str]:
    from launcher.agent import requirements

    if requirements.__name__ not in run_script:
        raise UsageError(
            f"the run.sh.j2 in {plan.templates_dir} installs no requirements. Take that part from ours."
        )
    stack = ["pydantic", "pyyaml", *_packages(job)] if plan.install_stack else []
    uv = os.path.join(os.path.dirname(sys.executable), "uv")
    return {requirements.FILE: to_json({"lines": plan.requirements, "stack": stack, "uv": uv})}


def _spec(plan: Plan, job: Job) -> str:
    spec = JobSpec(
        run_id=plan.run_id,
        stage=job.name,
        inputs=[{"stage": i.stage, "kind": i.kind.value, "folder": i.folder} for i in job.inputs],
        requires=list(job.requires),
        secrets=list(job.secrets),
        optional_secrets=list(job.optional_secrets),
        storage=job.storage,
        git=asdict(job.code) if isinstance(job.code, GitCode) else None,
        install=_packages(job) if plan.install_packages else None,
        time_limit=job.time_limit,
        max_restarts=plan.max_restarts,
        hang_timeout=plan.hang_timeout,
        round=plan.round,
        sweep=plan.sweep,
        dollars_per_hour=job.dollars_per_hour,
        budget=_budget(plan, job),
        notify=_notify(plan, job),
        borrowed=dict(plan.borrowed),
        taken={
            name: taken.saved()
            for name, taken in plan.taken.items()
            if taken.part != CHECKPOINTS or name == job.name
        },
    )
    return to_json(asdict(spec))


def _budget(plan: Plan, job: Job) -> dict[str, Any] | None:
    if not plan.budget:
        return None
    grace = plan.budget.grace or max(_GRACE_SECONDS, job.resources.grace)
    return asdict(plan.budget) | {"grace": grace, "highest_price": plan.highest_price}


def _notify(plan: Plan, job: Job) -> dict[str, Any] | None:
    if not plan.webhooks:
        return None
    edges = plan.edges
    needed = {own.name: {*(taken.stage for taken in own.inputs), *own.requires} for own in plan.to_run}
    # The agent runs outside run.sh, which sets `env_vars`.
    variables = {name.lower(): value for name, value in job.env.items()}
    return {
        "variables": plan.webhooks,
        "proxies": {s: variables[f"{s}_proxy"] for s in ("http", "https", "no") if f"{s}_proxy" in variables},
        "edges": edges,
        "needs": {
            stage: [name for name in earlier if plan.dependency == "afterok" or name in needed[stage]]
            for stage, earlier in edges.items()
        },
        "sweep": plan.cohort and asdict(plan.cohort),
    }
