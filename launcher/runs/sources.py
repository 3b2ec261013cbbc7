"""Finds what a run is made from and who may read that, and keeps the run's folder closed to everyone else."""

import grp
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import chain, starmap
from operator import and_
from pathlib import Path

from launcher.agent import privacy, records
from launcher.agent.privacy import EVERYONE, SOURCES_FILE, Readers, Sources
from launcher.plan import GitCode, Job, Plan
from launcher.runs.run import RECORD_FILE, Run
from launcher.runs.snapshot import Snapshot
from launcher.runs.status import Observation
from validations.errors import UsageError


def find_sources(
    plan: Plan, snapshots: Mapping[str, Snapshot], shares_files: bool, known: Readers, shared: Plan | None
) -> Sources:
    """Returns what the run reads and who may read that.

    `known` is what the config alone allows. `shared` is the plan of a sweep's shared stages.
    """
    reads = [(job, path) for job in plan.jobs for paths in job.reads.values() for path in paths]
    named = [(job, path) for job in plan.jobs for path in named_paths(job)]
    # A job that shares these files looks at all of them before it reads any.
    most = privacy.QUICK_LOOK if shares_files else None
    seen = [
        *privacy.expanded(dict.fromkeys(starmap(Job.on_host, reads)), most),
        *(path for path in starmap(Job.on_host, named) if os.path.isfile(path) or os.path.isdir(path)),
        *dict.fromkeys(
            f"{taken.place.folder}/{RECORD_FILE}" for taken in plan.taken.values() if not plan.round
        ),
    ]

    def readers_in(parent: Path | None) -> Readers:
        of_code = (snapshot.readers(parent) for snapshot in snapshots.values())
        return reduce(and_, of_code, known & privacy.readers_of(seen, parent and parent / plan.run_id))

    exp_dirs = {Path(job.storage).parents[1] if shares_files else None for job in plan.jobs if job.storage}
    found = Sources(
        paths=list(dict.fromkeys(path for _, path in reads)),
        named=list(dict.fromkeys(path for _, path in named)),
        here=readers_in(plan.run_dir.parent),
        storage=reduce(and_, map(readers_in, exp_dirs), EVERYONE),
        elsewhere=readers_in(None),
        shares_files=shares_files,
    )
    # After a resume the code comes from the run's own copy, and what was made from earlier data is still there.
    stored: Iterable[Sources | None] = (
        Sources.read(plan.run_dir / job.name) for job in plan.jobs if plan.round
    )
    # A model can repeat what it has learned, so what comes from another run is as private as that run.
    places = [taken.place for taken in plan.taken.values()]
    stored = chain(stored, (Sources.read(Path(place.folder, place.stage)) for place in places))
    return reduce(_joined, filter(None, (*stored, sources_in(shared) if shared else None)), found)


def _joined(sources: Sources, earlier: Sources) -> Sources:
    return replace(
        sources,
        paths=list(dict.fromkeys([*sources.paths, *earlier.paths])),
        named=list(dict.fromkeys([*sources.named, *earlier.named])),
        here=sources.here & earlier.here,
        storage=sources.storage & earlier.elsewhere,
        elsewhere=sources.elsewhere & earlier.elsewhere,
    )


def named_paths(job: Job) -> Iterator[str]:
    """Yields the path of a local repository, and the paths among a script's arguments."""
    if isinstance(job.code, GitCode) and job.code.url.startswith("/"):
        yield from (job.code.url, f"{job.code.url}/.git")
    for word in job.command:
        if isinstance(word, str) and (path := word.rpartition("=")[2]).startswith("/"):
            yield path


def sources_in(plan: Plan) -> Sources | None:
    text = (plan.to_run or plan.jobs)[0].files.get(SOURCES_FILE)
    return Sources.parse(text) if text else None


def readers_for(plans: Iterable[Plan]) -> Readers:
    return reduce(and_, (sources.here for sources in map(sources_in, plans) if sources), EVERYONE)


def describe(readers: Readers) -> str:
    who = "you"
    if readers.group is not None:
        try:
            who += f" and the group {grp.getgrgid(readers.group).gr_name}"
        except KeyError:
            who += f" and the group {readers.group}"
    return (
        f"Only {who} can read this run, since {readers.because} is private. permissions=umask would open it."
    )


@contextmanager
def closed(folder: Path, readers: Readers) -> Iterator[None]:
    """Keeps what is written to the folder within the block closed to all but `readers`."""
    privacy.close(folder, readers)
    yield
    privacy.close_contents(folder)


def follow_jobs(run: Run, observed: Mapping[str, Observation]) -> None:
    """Closes the launcher's folder if a job says that it has read something private. Raises PrivacyError."""
    stored = (records.read_record(run.folder / stage) for stage in run.stage_names)
    if any(record and record.get("private") for record in (*stored, *(o.record for o in observed.values()))):
        privacy.close(run.folder, Readers(because="a source that a job has read"))


@contextmanager
def fetching(run: Run, observed: Mapping[str, Observation]) -> Iterator[None]:
    """Keeps what is brought to the run's folder within the block as private as what its jobs have read."""
    try:
        follow_jobs(run, observed)
    except privacy.PrivacyError as error:
        raise UsageError(f"{error}.") from error
    with closed(run.folder, EVERYONE):
        yield
