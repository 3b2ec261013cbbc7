"""Renders a sweep as job arrays, one for each stage of the points of one shape. A task runs its point's job.sbatch."""

from collections import defaultdict
from collections.abc import Mapping

from launcher.clusters.slurm.scripts import (
    Options,
    dependency_ids,
    job_name,
    overruled_variables,
    sbatch_options,
)
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.plan import Plan, SweepPlan
from launcher.rendering import render_template

_OF_ONE_RUN = ("job-name", "chdir", "output")

Shape = tuple[tuple[str, tuple[tuple[str, str | int | bool], ...]], ...]
"""A run's shape is each stage's name and sbatch options."""


def render_arrays(settings: SlurmSettings, sweep: SweepPlan) -> Mapping[str, str]:
    first = sweep.points[0]
    if any((plan.after, plan.dependency) != (first.after, first.dependency) for plan in sweep.points):
        return {}
    groups: dict[Shape, list[Plan]] = defaultdict(list)
    for plan in sweep.points:
        groups[_shape(settings, plan)].append(plan)

    files, all_options = {}, []
    for number, (shape, plans) in enumerate(groups.items()):
        folder = sweep.folder / "arrays" / str(number)
        files[f"arrays/{number}/runs"] = "".join(f"{plan.run_dir}\n" for plan in plans)
        for position, (stage, shared_options) in enumerate(shape):
            options: Options = {
                "job-name": job_name(settings, sweep.folder.name, stage),
                **dict(shared_options),
                "chdir": str(folder),
                "output": str(folder / f"{stage}.log").replace("%", "%%"),
            }
            all_options.append(options)
            files[f"arrays/{number}/{stage}.sbatch"] = render_template(
                "slurm/array.sbatch.j2",
                first.templates_dir,
                stage=stage,
                options=options,
                must_have_succeeded=[name for name, _ in shape[:position] if first.dependency == "afterok"],
            )
    files["submit.sh"] = render_template(
        "slurm/submit_sweep.sh.j2",
        first.templates_dir,
        sweep=sweep,
        arrays=[[stage for stage, _ in shape] for shape in groups],
        secrets=sorted(
            {name for plan in filter(None, (sweep.shared, *sweep.points)) for name in plan.secrets}
        ),
        job_names=",".join(dict.fromkeys(str(options["job-name"]) for options in all_options)),
        dependency=first.dependency,
        after=dependency_ids(first),
        overruled=overruled_variables(all_options),
    )
    return files


def _shape(settings: SlurmSettings, plan: Plan) -> Shape:
    return tuple(
        (
            job.name,
            tuple(item for item in sbatch_options(settings, plan, job).items() if item[0] not in _OF_ONE_RUN),
        )
        for job in plan.jobs
    )
