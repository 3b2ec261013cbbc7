"""Renders a sweep as job arrays, one for each stage of the points of one shape. A task runs its point's job.sbatch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher.clusters.slurm.scripts import (
    Options,
    dependency_ids,
    fallback_flags,
    job_name,
    overruled_variables,
    sbatch_options,
)
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.plan import Dependency, Plan, SweepPlan
from launcher.rendering import render_template

_OF_ONE_RUN = ("job-name", "chdir", "output")


class _Stage(NamedTuple):
    name: str
    waits_for: tuple[str, ...]
    job_name: str
    options: tuple[tuple[str, str | int | bool], ...]
    fallback: str


class _Shape(NamedTuple):
    """Points can share their arrays if they agree in all of this."""

    stages: tuple[_Stage, ...]
    dependency: Dependency
    after: str


def render_arrays(settings: Sequence[SlurmSettings], sweep: SweepPlan) -> Mapping[str, str]:
    """Returns the files of the sweep's folder. `settings` has those of each point."""
    first = sweep.points[0]
    groups: dict[_Shape, list[Plan]] = defaultdict(list)
    for own, plan in zip(settings, sweep.points, strict=True):
        if plan.to_run:
            groups[_shape(own, plan, sweep.folder.name)].append(plan)
    if not groups:
        return {}

    files, all_options = {}, []
    for number, (shape, plans) in enumerate(groups.items()):
        folder = sweep.folder / "arrays" / str(number)
        files[f"arrays/{number}/runs"] = "".join(f"{plan.run_dir}\n" for plan in plans)
        for stage in shape.stages:
            options: Options = {
                "job-name": stage.job_name,
                **dict(stage.options),
                "chdir": str(folder),
                "output": str(folder / f"{stage.name}.log").replace("%", "%%"),
            }
            all_options.append(options)
            files[f"arrays/{number}/{stage.name}.sbatch"] = render_template(
                "slurm/array.sbatch.j2",
                first.templates_dir,
                stage=stage.name,
                options=options,
                fallback=stage.fallback,
                must_have_succeeded=stage.waits_for if shape.dependency == "afterok" else (),
            )
    files["submit.sh"] = render_template(
        "slurm/submit_sweep.sh.j2",
        first.templates_dir,
        sweep=sweep,
        groups=list(groups),
        secrets=sorted(
            {name for plan in filter(None, (sweep.shared, *sweep.points)) for name in plan.secrets}
        ),
        job_names=",".join(dict.fromkeys(str(options["job-name"]) for options in all_options)),
        overruled=overruled_variables(all_options),
        # A template in `templates_dir` may use these three in place of `groups`.
        arrays=[[stage.name for stage in shape.stages] for shape in groups],
        dependency=first.dependency,
        after=dependency_ids(first),
    )
    return files


def _shape(settings: SlurmSettings, plan: Plan, sweep: str) -> _Shape:
    edges = plan.edges
    stages = tuple(
        _Stage(
            job.name,
            edges[job.name],
            job_name(settings, sweep, job.name),
            tuple(item for item in sbatch_options(settings, plan, job).items() if item[0] not in _OF_ONE_RUN),
            fallback_flags(settings, plan, job),
        )
        for job in plan.to_run
    )
    return _Shape(stages, plan.dependency, dependency_ids(plan))
