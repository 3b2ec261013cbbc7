"""Writes a sweep: each point's run folder, the shared run's, and the sweep's own."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from launcher.config.compose import Collection
from launcher.config.grid import Grid
from launcher.config.overrides import Override
from launcher.config.saving import holds_a_secret, saved_command
from launcher.plan import Plan, SweepPlan
from launcher.planning import preflight
from launcher.planning.inspection import completed, snapshots_of, warnings_in
from launcher.planning.schema import LaunchSettings
from launcher.rendering import to_json
from launcher.runs.names import folder_name, random_suffix
from launcher.runs.run import Run
from launcher.runs.snapshot import Snapshot
from launcher.runs.sources import closed, readers_for
from launcher.runs.sweep import RECORD_FILE, Point, PointRecord, Sweep, SweepRecord
from launcher.runs.writing import write_files, write_run
from launcher.verbs import launching
from launcher.verbs.sweep_planning import PlannedRun, plan_points, split_shared
from validations.errors import Fault, refuse
from validations.secret_forms import redact
from validations.secrets import Secret, is_exempt

_ONE_FOR_ALL = ("dry_run", "json", "sweep")


@dataclass(frozen=True)
class WrittenSweep:
    sweep: Sweep
    planned: SweepPlan
    settings: LaunchSettings
    secrets: Mapping[str, str]
    warnings: Sequence[str]


def write_sweep(
    arguments: Sequence[str],
    collection: Collection,
    program: Sequence[str],
    command: Sequence[str],
    new_suffix: Callable[[], str] = random_suffix,
) -> WrittenSweep:
    """`program` is how a point's own launch would begin; `command` is what was typed."""
    grid = Grid.of(arguments, collection)
    refuse(
        Fault(axis[0].key, "has one value for the whole sweep", "Give one; quote it if it holds a comma")
        for axis in grid.axes
        if len(axis) > 1 and (axis[0].path[0] in _ONE_FOR_ALL or holds_a_secret(axis[0].key))
    )
    shared, points = split_shared(plan_points(grid, collection, new_suffix), new_suffix())
    doubts = preflight.before_launch((run.config, run.plan) for run in (shared, *points) if run)
    first, now = points[0], datetime.now(UTC)
    name = os.path.commonprefix([point.plan.name for point in points]).rstrip("-_. ") or "runs"  # noqa: RUF071
    folder = first.plan.run_dir.with_name(folder_name(f"{name}-sweep", new_suffix()))
    cap = first.config.launch.sweep.max_parallel or (
        1 if first.config.cluster.single_machine else first.config.cluster.default_cap
    )
    planned = SweepPlan(folder, cap, shared.plan if shared else None, tuple(point.plan for point in points))
    secrets = _secrets_of(points)
    record = SweepRecord(
        name=name,
        created=now.isoformat(),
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
    one_cluster = all(point.config.cluster == first.config.cluster for point in points)
    files = {
        **(first.config.cluster.render_sweep(planned) if one_cluster else {}),
        "launcher_cmd.log": saved_command(command, list(secrets.values())) + "\n",
        RECORD_FILE: to_json(record.saved()),
    }

    writer = _RunWriter(program, folder.name, now, doubts)
    try:
        shared_run = writer.write(shared, command) if shared else None
        lender = writer.plans[0] if shared else None
        runs = [writer.write(point, lender=lender) for point in points]
        folder.mkdir()
        with closed(folder, readers_for(writer.plans)):
            write_files(folder, files)
    except BaseException:
        for run in writer.written:
            shutil.rmtree(run.folder, ignore_errors=True)
        raise
    sweep = Sweep(
        folder,
        name,
        cap,
        shared_run,
        [Point(r, p.overrides) for r, p in zip(runs, record.points, strict=True)],
    )
    values = {variable: secret.value for variable, secret in secrets.items()}
    planned = replace(planned, shared=lender, points=tuple(writer.plans[-len(points) :]))
    warnings = dict.fromkeys(warning for plan in writer.plans for warning in warnings_in(plan))
    return WrittenSweep(sweep, planned, first.config.launch, values, list(warnings))


class _RunWriter:
    def __init__(self, program: Sequence[str], sweep_id: str, now: datetime, doubts: Sequence[str]) -> None:
        self._program, self._sweep_id, self._now, self._doubts = program, sweep_id, now, doubts
        self._snapshot = cache(Snapshot.of)
        self.written: list[Run] = []
        self.plans: list[Plan] = []

    def write(self, planned: PlannedRun, command: Sequence[str] = (), lender: Plan | None = None) -> Run:
        config, plan = planned.config, replace(planned.plan, sweep=self._sweep_id)
        snapshots = snapshots_of(plan.jobs, self._snapshot)
        # The sweep's checks ran together. Only if some were in doubt is each point asked for its own.
        doubts = preflight.before_launch([(config, plan)]) if self._doubts else []
        plan = completed(config, plan, snapshots, doubts, lender)
        command = command or [*self._program, *map(str, planned.overrides)]
        files = launching.render(config, plan, command, self._now)
        twin: Path | None = self.written[0].folder if self.written else None
        self.written.append(write_run(plan, files, snapshots, twin))
        self.plans.append(plan)
        return self.written[-1]


def _secrets_of(points: Sequence[PlannedRun]) -> dict[str, Secret]:
    """All points are submitted with one set of secrets."""
    secrets: dict[str, Secret] = {}
    for secret in (secret for point in points for secret in point.config.secrets()):
        if secrets.setdefault(secret.variable, secret) != secret:
            refuse([Fault(secret.variable, "is a secret, and has one value for the whole sweep", "Give one")])
    return secrets


def _saved_text(override: Override, point: PlannedRun) -> str:
    """A signed URL keeps its host and path, which tell the points apart."""
    if is_exempt(override.key, point.config.launch.not_secret):
        return override.text
    return redact(override.text)
