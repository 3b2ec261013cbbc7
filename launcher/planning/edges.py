"""Works out which stages each stage waits for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from launcher.plan import After, Job, Schedule
from launcher.planning.schema import Config
from launcher.runs.run import Run
from launcher.stages.base import Stage
from validations.errors import Fault, suggest


def check_needs(stages: Sequence[Stage[Any]]) -> Iterator[Fault]:
    names = [stage.context.name for stage in stages]
    for position, stage in enumerate(stages):
        for name in (name for name in stage.settings.needs if name not in names[:position]):
            if name in names:
                cure = f"List {name} before {stage.context.name} in `stages`, or remove it"
                yield stage.fault("needs", "names a stage that does not come earlier", cure, name)
            else:
                yield stage.fault(
                    "needs", "names no stage of this run", suggest(name, names[:position]), name
                )


def with_edges(jobs: Sequence[Job], stages: Sequence[Stage[Any]], schedule: Schedule) -> tuple[Job, ...]:
    """Gives each job all that it depends on, directly or not, in the order of the jobs."""
    done: dict[str, Job] = {}
    for job, stage in zip(jobs, stages, strict=True):
        direct = {*(taken.stage for taken in job.inputs), *job.requires, *stage.settings.needs} & done.keys()
        awaited = direct.union(*(done[name].depends_on for name in direct))
        earlier = tuple(name for name in done if schedule == "chain" or name in awaited)
        done[job.name] = replace(job, depends_on=earlier)
    return tuple(done.values())


def awaiting(config: Config, run: Run, job_ids: Iterable[str]) -> After:
    """Returns the wait for a run. The launcher does the waiting if another scheduler has those jobs."""
    ids = tuple(job_ids) if config.cluster.is_the_scheduler_of(run) else ()
    return After(ids, run.folder, run.record.cluster)
