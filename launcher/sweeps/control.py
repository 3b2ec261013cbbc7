"""Submits, watches and cancels a whole sweep."""

import fcntl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from launcher import control
from launcher.agent.records import State
from launcher.clusters.registry import cluster_of
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, is_settled, overall_state
from launcher.sweeps.sweep import Sweep
from validations.errors import UsageError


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
    """Each point waits for the shared run as it is submitted. Interrupted, this can be called again."""
    waiting = [run for run in sweep.runs if not run.job_ids() and not run.cancelled]
    if not waiting:
        raise UsageError(f"{sweep.folder.name} has been submitted already.")
    for run in waiting:
        control.secrets_for(run, given)
    active: list[Run] = [point.run for point in sweep.points if point.run.job_ids()]
    for run in waiting:
        while sweep.max_parallel and len(active) >= sweep.max_parallel:
            seen = control.patiently(partial(control.statuses, active))
            active = [run for run, status in zip(active, seen, strict=True) if not status.state.is_over]
            if len(active) >= sweep.max_parallel:
                time.sleep(cluster_of(run).poll_seconds)
        if not run.cancelled:
            control.submit(run, given, say)
            say(f"Submitted {run.folder.name}.")
            active += [run] * (run is not sweep.shared)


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


def cancel(sweep: Sweep) -> SweepStatus:
    unfinished = [run for run in reversed(sweep.runs) if not is_settled(run)]
    # All marks come first, so that no point starts in the place of a cancelled one.
    for run in unfinished:
        run.mark_cancelled()
    if (sweep.folder / "submit.sh").exists():
        cluster_of(sweep.runs[0]).cancel_many(unfinished)
    else:
        for run in unfinished:
            control.cancel(run)
    return status(sweep)
