"""Describes a plan as a table, with the paths of the scripts, and draws its graph unless that is a chain."""

from collections.abc import Sequence

from launcher.agent import adoption
from launcher.cli.forecast_view import describe_forecast, describe_total
from launcher.cli.graph_view import draw_graph, reuse_note
from launcher.cli.output import short_path, table
from launcher.cli.source_view import describe_sources
from launcher.plan import Job, Plan
from launcher.runs.run import Run
from launcher.runs.sweep import Sweep
from launcher.settings.kinds import Device
from validations.types import format_duration

_CLUSTER_FILES = ("job.sbatch", "manifest.yaml", "request.json", "run.sh")
_MOST_POINTS = 20


def describe_plans(target: Run | Sweep, plans: Sequence[Plan]) -> str:
    """Describes a run's plan, or a sweep's shared stages, its first point and the keys that vary."""
    texts = [_describe(plan, run) for plan, run in zip(plans[:2], target.runs, strict=False)]
    if isinstance(target, Run):
        return texts[0]
    points, cap = target.points, f", {target.max_parallel} at a time" if target.max_parallel else ""
    parts = [f"Sweep {target.name}: {len(points)} points{cap}, in {short_path(target.folder)}\n"]
    if target.shared:
        parts.append(f"Once for all points: {texts.pop(0)}")
    rows = [(point.run.folder.name, *point.overrides.values()) for point in points[:_MOST_POINTS]]
    parts += [f"The first point: {texts[0]}", table(("run", *points[0].overrides), rows)]
    if len(points) > _MOST_POINTS:
        parts.append(f"and {len(points) - _MOST_POINTS} more")
    parts += ["", describe_total([job for plan in plans for job in plan.to_run])]
    return "\n".join(parts) + "\n"


def _describe(plan: Plan, run: Run) -> str:
    header = ("stage", "class", "hardware", "nodes", "processes", "time", "takes", "script")
    lines = [f"Run {plan.name} on {run.record.cluster}, in {short_path(plan.run_dir)}", ""]
    reused = {stage.name: reuse_note(stage.reused_from) for stage in run.record.stages if stage.reused_from}
    lines.append(table(header, [_row(plan, job, reused.get(job.name)) for job in plan.jobs]))
    if any(len(job.depends_on) < position for position, job in enumerate(plan.jobs)):
        lines += ["", draw_graph({job.name: job.depends_on for job in plan.jobs}, reused)]
    if notes := [f"{job.name}: {note}" for job in plan.jobs for note in (*describe_sources(job), *job.notes)]:
        lines += ["", *notes]
    if plan.to_run:
        lines += ["", describe_forecast(plan.to_run)]
    lines += [
        f"{name}: The forecast includes the steps that it takes over."
        for name, taken in plan.taken.items()
        if taken.part == adoption.CHECKPOINTS
    ]
    return "\n".join(lines) + "\n"


def _row(plan: Plan, job: Job, reused: str | None) -> tuple[object, ...]:
    folder = plan.run_dir / job.name
    return (
        job.name,
        job.stage_class,
        job.instance.name + (f" ({job.device})" if job.device is not Device.CPU else ""),
        job.nodes,
        job.processes_per_node,
        format_duration(job.time_limit) if job.time_limit else "-",
        ", ".join(dict.fromkeys(taken.stage for taken in job.inputs)) or "-",
        reused or short_path(next(folder / name for name in _CLUSTER_FILES if (folder / name).exists())),
    )
