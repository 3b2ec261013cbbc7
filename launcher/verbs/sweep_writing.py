"""Writes a sweep: each point's run folder, the shared run's, and the sweep's own."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace

from launcher.config.compose import Collection
from launcher.config.overrides import Override
from launcher.config.saving import saved_command
from launcher.plan import Cohort, SweepPlan
from launcher.planning import preflight
from launcher.planning.oversight import sweep_faults
from launcher.rendering import to_json
from launcher.runs.names import folder_name, random_suffix
from launcher.runs.sources import closed, readers_for
from launcher.runs.sweep import RECORD_FILE, Point, PointRecord, Sweep, SweepRecord
from launcher.runs.writing import write_files
from launcher.settings.dotted import is_under
from launcher.verbs.launching import Drafter, RunWriter, Written
from launcher.verbs.sweep_planning import PlannedRun, grid_of, plan_points, split_shared
from validations.errors import Fault, refuse
from validations.secret_forms import redact
from validations.secrets import Secret


def write_sweep(
    overrides: Sequence[str],
    collection: Collection,
    program: Sequence[str],
    arguments: Sequence[str],
    new_suffix: Callable[[], str] = random_suffix,
) -> Written[Sweep]:
    """Checks every point, then writes all or nothing. `program` and `arguments` make the command that was typed."""
    drafter = Drafter(collection)
    grid = grid_of(overrides, collection, drafter)
    shared, points = split_shared(plan_points(grid, drafter, new_suffix), new_suffix())
    refuse(sweep_faults([(point.config, point.plan) for point in points]))
    has_warnings = bool(preflight.before_launch((run.config, run.plan) for run in (shared, *points) if run))
    first, writer, command = points[0], RunWriter(), [*program, *arguments]
    name = os.path.commonprefix([point.plan.name for point in points]).rstrip("-_. ") or "runs"  # noqa: RUF071
    folder = first.plan.run_dir.with_name(folder_name(f"{name}-sweep", new_suffix()))
    cap = first.config.launch.sweep.max_parallel or (
        1 if first.config.cluster.single_machine else first.config.cluster.default_cap
    )
    planned = SweepPlan(folder, cap, shared.plan if shared else None, tuple(point.plan for point in points))
    secrets = _secrets_of(points)
    record = SweepRecord(
        name=name,
        created=writer.now.isoformat(),
        max_parallel=cap,
        shared=shared and os.path.relpath(shared.plan.run_dir, folder),
        points=tuple(
            PointRecord(
                run=os.path.relpath(p.plan.run_dir, folder),
                overrides={o.key: _saved_text(o, p) for o in p.varying},
            )
            for p in points
        ),
    )
    cluster, clusters = first.config.cluster, [point.config.cluster for point in points]
    is_mixed = any(other != cluster for other in clusters)
    files = {
        **(cluster.render_mixed_sweep(planned, clusters) if is_mixed else cluster.render_sweep(planned)),
        "launcher_cmd.log": saved_command(command, secrets) + "\n",
        RECORD_FILE: to_json(record.saved()),
    }

    def write(run: PlannedRun, command: Sequence[str]) -> None:
        plan = replace(run.plan, sweep=folder.name, cohort=Cohort("launched", len(points), run is not shared))
        # The checks ran for all runs together. Only if they warned is each run checked for its own warnings.
        warnings = preflight.before_launch([(run.config, plan)]) if has_warnings else []
        writer.write(run.config, plan, command, warnings, writer.plans[0] if plan.borrowed else None)

    try:
        if shared:
            write(shared, command)
        for point in points:
            write(point, [*program, *collection.flags(), *map(str, point.overrides)])
        folder.mkdir()
        with closed(folder, readers_for(writer.plans)):
            write_files(folder, files)
    except BaseException:
        for run in writer.runs:
            shutil.rmtree(run.folder, ignore_errors=True)
        raise
    written = [
        Point(run, p.overrides) for run, p in zip(writer.runs[-len(points) :], record.points, strict=True)
    ]
    sweep = Sweep(folder, name, cap, writer.runs[0] if shared else None, written)
    return Written(sweep, writer.plans, first.config.launch, secrets)


def _secrets_of(points: Sequence[PlannedRun]) -> list[Secret]:
    """Returns the one set of secrets with which all points are submitted."""
    secrets: dict[str, Secret] = {}
    for secret in (secret for point in points for secret in point.config.secrets()):
        if secrets.setdefault(secret.variable, secret) != secret:
            refuse([Fault(secret.variable, "is a secret, and has one value for the whole sweep", "Give one")])
    return list(secrets.values())


def _saved_text(override: Override, point: PlannedRun) -> str:
    """Returns the value with its secrets masked. A signed URL keeps its host and path, which tell points apart."""
    if is_under(override.key, point.config.launch.not_secret):
        return override.text
    return redact(override.text)
