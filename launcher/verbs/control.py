"""What can be done with a written run: submit it, look at it, wait for it, cancel it."""

import os
import time
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from launcher.agent import cancellation
from launcher.agent.privacy import PrivacyError
from launcher.agent.records import State
from launcher.clusters.registry import cluster_of
from launcher.runs import sources
from launcher.runs.run import Run
from launcher.runs.status import Observation, RunStatus, is_settled, run_status
from validations.errors import ClusterError, UsageError

T = TypeVar("T")

_OUTAGE_SECONDS = 300
"""How long waiting goes on while the scheduler does not answer."""


def submit(run: Run, given: Mapping[str, str] | None = None, say: Callable[[str], object] = print) -> Run:
    """Secrets that are not `given` come from the environment."""
    if run.cancelled:
        raise UsageError(f"{run.folder.name} was cancelled. Use the verb `resume` to go on with it.")
    secrets = secrets_for(run, given or {})
    follow_earlier_run(run, say)
    cluster_of(run).submit(run, secrets)
    return run.with_job_ids()


def secrets_for(run: Run, given: Mapping[str, str]) -> dict[str, str]:
    available = ChainMap(dict(given), os.environ)
    if missing := [name for name in run.record.secrets if not available.get(name)]:
        raise UsageError(
            f"the secret {', '.join(missing)} is not set. A run stores no secret: export it, then submit."
        )
    names = (*run.record.secrets, *run.record.optional_secrets)
    return {name: available[name] for name in names if available.get(name)}


def follow_earlier_run(run: Run, say: Callable[[str], object]) -> None:
    """A scheduler can wait for its own jobs. For anything else, the launcher does."""
    after = run.record.after
    if not after or not after.run_dir:
        return
    earlier = Run.open(Path(after.run_dir))
    seen = status(earlier)
    if not seen.state.is_over and not (
        after.job_ids and after.cluster == run.record.cluster and cluster_of(run).follows_itself()
    ):
        say(f"Waiting for {earlier.folder.name} to end.")
        seen = wait(earlier)
    # A scheduler may have forgotten a failed job, and Slurm then takes `afterok` as met.
    bad = [stage for stage in seen.stages if stage.state.is_over and stage.state is not State.SUCCEEDED]
    if bad and run.record.dependency == "afterok":
        raise UsageError(
            f"after={earlier.folder.name}: its stage {bad[0].name} is {bad[0].state}, and dependency=afterok, "
            "so nothing was submitted."
        )


def _observe(run: Run) -> Mapping[str, Observation]:
    return {} if is_settled(run) else cluster_of(run).observe(run)


def status(run: Run) -> RunStatus:
    observed = _observe(run)
    with suppress(PrivacyError):  # a colleague may look at a run that only its owner can close
        sources.follow_jobs(run, observed)
    return run_status(run, observed)


def fetch(run: Run, stages: Sequence[str]) -> None:
    with sources.fetching(run, {} if cluster_of(run).shares_files else _observe(run)):
        cluster_of(run).fetch(run, stages)


def statuses(runs: Sequence[Run]) -> list[RunStatus]:
    """With one look for all the runs of a cluster, where its back end can."""
    ids = [run.job_ids() for run in runs]
    observed = {
        run.folder: seen
        for group in by_cluster(run for run in runs if not is_settled(run))
        for run, seen in zip(group, cluster_of(group[0]).observe_many(group), strict=True)
    }
    seen = [run_status(run, observed.get(run.folder, {})) for run in runs]
    # A run that was submitted during the look has an id that the look lacks, and would count as gone.
    return [
        its if run.job_ids() == before else statuses([run])[0]
        for run, its, before in zip(runs, seen, ids, strict=True)
    ]


def by_cluster(runs: Iterable[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        groups[f"{run.record.cluster} {run.record.cluster_settings}"].append(run)
    return list(groups.values())


def patiently(look: Callable[[], T]) -> T:
    """Rides out a scheduler that is briefly away."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return look()
        except ClusterError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def watch(run: Run) -> Iterator[RunStatus]:
    """The status now and then, the last time when the run is over."""
    pause, longest = 0.1, cluster_of(run).poll_seconds
    seen = status(run)
    while True:
        if not seen.submitted:
            raise UsageError(f"{run.folder.name} has not been submitted. Use the verb `submit` first.")
        yield seen
        if seen.state.is_over:
            return
        time.sleep(pause)
        pause = min(longest, pause * 1.15)
        seen = patiently(lambda: status(run))


def wait(run: Run) -> RunStatus:
    *_, last = watch(run)
    return last


def mark_cancelled(run: Run, now: bool) -> None:
    cancellation.mark(run.folder, 0 if now else cluster_of(run).grace_period())


def cancel(run: Run, now: bool = False) -> RunStatus:
    """A running stage takes a last checkpoint, unless `now`. What has finished stays as it is."""
    if not is_settled(run):
        # The mark comes first, so that a stage which starts in this very moment sees it.
        mark_cancelled(run, now)
    try:
        cluster_of(run).cancel(run)
    except ClusterError:
        if not is_settled(run):
            run.unmark_cancelled()
            raise
    return status(run)
