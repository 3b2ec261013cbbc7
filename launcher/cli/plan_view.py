"""The plan, as a table with the paths of the scripts."""

from launcher.cli.output import short_path, table
from launcher.cli.source_view import describe_sources
from launcher.plan import Job, Plan
from launcher.settings.kinds import Device
from validations.types import format_duration

_CLUSTER_FILES = ("job.sbatch", "manifest.yaml", "request.json", "run.sh")


def describe_plan(plan: Plan, cluster: str) -> str:
    header = ("stage", "class", "hardware", "nodes", "processes", "time", "takes", "script")
    lines = [f"Run {plan.name} on {cluster}, in {short_path(plan.run_dir)}", ""]
    lines.append(table(header, [_row(plan, job) for job in plan.jobs]))
    if notes := [f"{job.name}: {note}" for job in plan.jobs for note in (*describe_sources(job), *job.notes)]:
        lines += ["", *notes]
    return "\n".join(lines) + "\n"


def _row(plan: Plan, job: Job) -> tuple[object, ...]:
    folder = plan.run_dir / job.name
    return (
        job.name,
        job.stage_class,
        job.instance.name + (f" ({job.device})" if job.device is not Device.CPU else ""),
        job.nodes,
        job.processes_per_node,
        format_duration(job.time_limit) if job.time_limit else "-",
        ", ".join(dict.fromkeys(taken.stage for taken in job.inputs)) or "-",
        short_path(next(folder / name for name in _CLUSTER_FILES if (folder / name).exists())),
    )
