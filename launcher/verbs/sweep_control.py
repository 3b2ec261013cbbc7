"""Submits, watches and cancels a whole sweep."""

import fcntl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from launcher.agent.records import State
from launcher.clusters.registry import cluster_of
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, is_settled, overall_state
from launcher.runs.sweep import Sweep
from launcher.verbs import control
from validations.errors import ClusterError, UsageError


@dataclass(frozen=True)
class SweepStatus:
    state: State
    shared: RunStatus | None
    points: Sequence[RunStatus]

    @property
    def runs(self) -> list[RunStatus]:
        return [*filter(None, [self.shared]), *self.points]


def status(sweep: Sweep) -> SweepStatus:
    seen = control.statuses(sweep.runs)
    state = overall_state([run.state for run in seen])
    return SweepStatus(state, seen[0] if sweep.shared else None, seen[bool(sweep.shared) :])


def submit(sweep: Sweep, given: Mapping[str, str], say: Callable[[str], object]) -> None:
    """A back end that rendered a submit.sh for the sweep takes it whole. Otherwise it is fed from here."""
    if all(run.cancelled or is_settled(run) for run in sweep.runs):
        raise UsageError(f"{sweep.folder.name} is over or was cancelled. Launch it again.")
    if not (sweep.folder / "submit.sh").exists():
        with _submitting(sweep):
            _feed(sweep, given, say)
        return
    first = sweep.runs[0]
    secrets: dict[str, str] = {}
    for run in sweep.runs:
        secrets |= control.secrets_for(run, given)
    control.follow_earlier_run(first, say)
    cluster_of(first).submit_sweep(sweep.folder, secrets)


def _feed(sweep: Sweep, given: Mapping[str, str], say: Callable[[str], object]) -> None:
    """The shared run first, then the points as there is room. Interrupted, this can be called again."""
    waiting = [run for run in sweep.runs if not run.job_ids() and not run.cancelled]
    if not waiting:
        raise UsageError(f"{sweep.folder.name} has been submitted already.")
    for run in waiting:
        control.secrets_for(run, given)
    active: list[Run] = [point.run for point in sweep.points if point.run.job_ids()]
    awaited = sweep.shared
    for run in waiting:
        if awaited and run is not awaited:
            # Here, and not within `submit`: the sweep may be cancelled meanwhile.
            say(f"Waiting for {awaited.folder.name} to end.")
            _until_fewer([awaited], 1)
            awaited = None
        if sweep.max_parallel:
            active = _until_fewer(active, sweep.max_parallel)
        while not run.cancelled:
            try:
                control.submit(run, given, say)
            except ClusterError as refusal:
                if not (active and cluster_of(run).is_full(refusal)):
                    raise
                say(f"The cluster has no room for {run.folder.name}. Waiting for a point to end.")
                active = _until_fewer(active, len(active))
                continue
            say(f"Submitted {run.folder.name}.")
            active += [run] * (run is not sweep.shared)
            if run.cancelled:  # while it was on its way
                cluster_of(run).cancel(run)
            break


def _until_fewer(runs: list[Run], limit: int) -> list[Run]:
    """Returns those that are not known to be over."""
    pause = 0.2
    while len(runs) >= limit:
        seen = control.patiently(partial(control.statuses, runs))
        runs = [run for run, status in zip(runs, seen, strict=True) if not status.state.is_over]
        if len(runs) >= limit:
            pause = min(cluster_of(runs[0]).poll_seconds, pause * 1.3)
            time.sleep(pause)
    return runs


@contextmanager
def _submitting(sweep: Sweep) -> Iterator[None]:
    with (sweep.folder / "submit.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another process is submitting {sweep.folder.name}.") from None
        except OSError:
            pass  # a file system without locks
        yield


def _is_being_submitted(sweep: Sweep) -> bool:
    try:
        with _submitting(sweep):
            return False
    except UsageError:
        return True


def watch(sweep: Sweep) -> Iterator[SweepStatus]:
    """The status now and then, the last time when the sweep is over."""
    pause, longest = 0.2, max(1.0, cluster_of(sweep.runs[0]).poll_seconds)
    is_fed, seen = _is_being_submitted(sweep), status(sweep)
    while True:
        yield seen
        if seen.state.is_over:
            return
        if not is_fed and all(run.state.is_over or not run.submitted for run in seen.runs):
            count = sum(not run.submitted for run in seen.runs)
            raise UsageError(
                f"{count} runs of {sweep.folder.name} have not been submitted. Use the verb `submit`."
            )
        time.sleep(pause)
        pause = min(longest, pause * 1.15)
        is_fed, seen = _is_being_submitted(sweep), control.patiently(partial(status, sweep))


def cancel(sweep: Sweep, now: bool = False) -> SweepStatus:
    unfinished = [run for run in reversed(sweep.runs) if not is_settled(run)]
    if not cluster_of(sweep.runs[0]).shares_files:
        # Only the cluster knows which have ended.
        seen = control.statuses(unfinished)
        unfinished = [run for run, its in zip(unfinished, seen, strict=True) if not its.state.is_over]
    # All marks come first, so that no point starts in the place of a cancelled one.
    for run in unfinished:
        control.mark_cancelled(run, now)
    for group in control.by_cluster(unfinished):
        cluster_of(group[0]).cancel_many(group)
    return status(sweep)
