"""Plans every point of a sweep before anything is written, and takes out the stages that all have in common."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from launcher.config.compose import Collection
from launcher.config.grid import Grid, space_of
from launcher.config.overrides import Override
from launcher.config.saving import holds_a_secret
from launcher.config.sections import validate_section
from launcher.plan import After, Job, Plan
from launcher.planning.repository import References
from launcher.planning.schema import Config, SweepSettings
from launcher.runs.names import folder_name
from launcher.verbs.launching import Drafter, plan_draft
from validations.errors import ConfigError, Fault, UsageError, refuse

_MOST_FAULTS = 20
_ONE_FOR_ALL = ("dry_run", "json", "sweep", "budget", "notify")


@dataclass(frozen=True)
class PlannedRun:
    config: Config
    plan: Plan
    overrides: Sequence[Override]
    varying: Sequence[Override] = ()


def grid_of(arguments: Sequence[str], collection: Collection, drafter: Drafter) -> Grid:
    """Returns every combination of the values, or as many drawn ones as `sweep.samples` asks for."""
    spaces = [space_of(argument, collection) for argument in arguments]
    refuse(
        Fault(
            space.override.key, "has one value for the whole sweep", "Give one; quote it if it holds a comma"
        )
        for space in spaces
        if space.size > 1 and (space.override.path[0] in _ONE_FOR_ALL or holds_a_secret(space.override.key))
    )
    # A file may set these keys, so only a composed point can tell.
    first = drafter.draft([space.at(0) for space in spaces])
    first.resolve()
    settings, faults = validate_section(SweepSettings, first.tree.get("sweep"), "sweep")
    refuse(faults)
    if settings and settings.samples:
        return Grid.drawn(spaces, settings.samples, settings.seed)
    return Grid.of(arguments, collection)


def plan_points(grid: Grid, drafter: Drafter, new_suffix: Callable[[], str]) -> list[PlannedRun]:
    references = References()
    planned: dict[str, PlannedRun] = {}
    faulty: dict[str, list[Sequence[Override]]] = defaultdict(list)
    for point in grid.points():
        try:
            config, plan = plan_draft(drafter.draft(point), new_suffix(), references)
            if config.launch.reuse:
                cure = "Name the earlier run with from_run=RUN, and list only the stages that follow it"
                raise ConfigError([Fault("reuse", "does not work for a sweep", cure, True)])
            while plan.run_id in planned or plan.run_dir.exists():
                config, plan = plan_draft(drafter.draft(point), new_suffix(), references)
            planned[plan.run_id] = PlannedRun(config, plan, point, grid.varying(point))
        except ConfigError as error:
            for fault in error.faults:
                faulty[str(fault)].append(grid.varying(point))
            if len(faulty) >= _MOST_FAULTS:
                break
    if faulty:
        lines = "".join(f"\n  - {fault}{_where(points)}" for fault, points in faulty.items())
        raise UsageError(f"the sweep has faults, so none of it was written:{lines}")
    return list(planned.values())


def _where(points: Sequence[Sequence[Override]]) -> str:
    typed = " ".join(o.key if holds_a_secret(o.key) else str(o) for o in points[0])
    more = f" and {len(points) - 1} more" if len(points) > 1 else ""
    return f" (at {typed}{more})" if typed else ""


def split_shared(points: Sequence[PlannedRun], suffix: str) -> tuple[PlannedRun | None, list[PlannedRun]]:
    """Makes the leading stages that are the same in all points a run of their own, which the points follow.

    Each point keeps at least its last stage. A later stage may rely on an earlier one in ways that it does not
    declare, so nothing after the first difference is shared.
    """
    first = points[0]
    if len(points) < 2 or any(_without_jobs(point) != _without_jobs(first) for point in points):
        return None, list(points)
    count = 0
    while all(
        count < len(point.plan.jobs) - 1
        and _comparable_job(point.plan, count) == _comparable_job(first.plan, count)
        for point in points
    ):
        count += 1
    if not count:
        return None, list(points)

    name = f"{first.plan.name}-shared"
    run_id = folder_name(name, suffix)
    jobs = tuple(
        replace(job, storage=job.storage and job.storage.replace(first.plan.run_id, run_id))
        for job in first.plan.jobs[:count]
    )
    plan = replace(
        first.plan, name=name, run_id=run_id, run_dir=first.plan.run_dir.with_name(run_id), jobs=jobs
    )
    shared = PlannedRun(replace(first.config, stages=first.config.stages[:count]), plan, first.overrides)
    return shared, [replace(point, plan=_after_shared(point.plan, shared)) for point in points]


def _without_jobs(point: PlannedRun) -> object:
    """Returns the point's cluster and plan without its jobs and names, for comparing points."""
    plan = point.plan
    return point.config.cluster, replace(plan, name="", run_id="", run_dir=plan.run_dir.parent, jobs=())


def _comparable_job(plan: Plan, index: int) -> Job:
    job = plan.jobs[index]
    return replace(job, storage=job.storage.replace(plan.run_id, "")) if job.storage else job


def _after_shared(plan: Plan, shared: PlannedRun) -> Plan:
    borrowed = {job.name: shared.plan.run_id for job in shared.plan.jobs}
    jobs = tuple(
        replace(job, depends_on=tuple(name for name in job.depends_on if name not in borrowed))
        for job in plan.jobs[len(borrowed) :]
    )
    after = After((), shared.plan.run_dir, shared.config.cluster_name)
    return replace(plan, jobs=jobs, borrowed=borrowed, after=after)
