"""The verbs for what has been written: submit, status, wait, cancel and fetch.

Each acts on the list `runs`, which a sweep has, and so has a single run.
"""

import os
import time
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, overload

from launcher.agent import budget, cancellation, records
from launcher.agent.privacy import PrivacyError
from launcher.agent.records import State
from launcher.clusters.errors import NotWholeError
from launcher.clusters.registry import cluster_of
from launcher.runs import locks, sources
from launcher.runs.disk_use import original_of
from launcher.runs.run import RECORD_FILE, Run
from launcher.runs.status import Observation, RunStatus, is_settled, run_status, state_of
from launcher.runs.sweep import RESUMED_FILE, RunOrSweep, Sweep, SweepStatus
from validations.errors import ClusterError, UsageError

Log = Callable[[str], object]

_OUTAGE_SECONDS = 300
"""Waiting goes on for this long while the scheduler does not answer."""


def submit(target: RunOrSweep, secrets: Mapping[str, str] | None = None, log: Log = print) -> RunOrSweep:
    """Submits a run or a sweep and returns it. Secrets that are not given come from the environment."""
    if not cluster_of(target.runs[0]).shares_files:
        _refuse_a_copy(target.runs[0], "submit")
    if isinstance(target, Run):
        if target.cancelled:
            raise UsageError(f"{target.folder.name} was cancelled. Use the verb `resume` to go on with it.")
        if all(stage.reused_from for stage in target.record.stages):
            return target
    elif all(run.cancelled or is_settled(run) for run in target.runs):
        raise UsageError(f"{target.folder.name} is over or was cancelled. Launch it again.")
    # The sweep's own script would send a removed point too.
    elif (
        target.removed
        or (target.folder / RESUMED_FILE).exists()
        or not (target.folder / "submit.sh").exists()
    ):
        with _submit_lock(target):
            _submit_one_by_one(target, secrets, log)
        return target
    secrets = _secrets_for(target.runs, secrets)
    if isinstance(target, Sweep):
        _submit_whole(target, secrets, log)
        return target
    _wait_for_earlier_run(target, log)
    if target.cancelled:
        raise UsageError(f"{target.folder.name} was cancelled, so nothing was submitted.")
    cluster_of(target).submit(target, secrets)
    if target.cancelled:  # while it was on its way
        cluster_of(target).cancel(target)
    return target.with_job_ids()


def _refuse_a_copy(run: Run, verb: str) -> None:
    """A copy has the names and ids of the original's jobs, and on a remote cluster its folder too."""
    original = original_of(run)
    if not original or not (original / RECORD_FILE).exists():
        return
    shared_ids = run.job_ids().items() & Run.open(original).job_ids().items()
    if shared_ids or not cluster_of(run).shares_files:
        raise UsageError(
            f"{run.folder} is a copy of {original}, and `{verb}` would act on that run's jobs. "
            "Name the original, or launch the copy anew with --config-path."
        )


def _submit_whole(sweep: Sweep, secrets: Mapping[str, str], log: Log) -> None:
    """Hands the sweep to the cluster, which sees to the shared run and the cap."""
    firsts = [sweep.shared] if sweep.shared else sweep.runs
    by_wait = {(run.record.after and run.record.after.run_dir, run.record.dependency): run for run in firsts}
    for run in by_wait.values():
        _wait_for_earlier_run(run, log)
    cluster, wanted = cluster_of(sweep.runs[0]), [run for run in sweep.runs if not run.cancelled]
    try:
        cluster.submit_sweep(sweep.folder, secrets)
    except NotWholeError as refusal:
        log(f"The sweep cannot go in whole: {refusal}")
        with _submit_lock(sweep):
            _submit_one_by_one(sweep, secrets, log)
        return
    # A `cancel` that came while the sweep was on its way has missed what went in after it.
    late = [run for run in reversed(wanted) if run.cancelled]
    if late and len(late) == len(wanted):
        cluster.cancel_many(late)
    else:
        for run in late:
            cluster.cancel(run)


def _submit_lock(sweep: Sweep) -> IO[bytes]:
    try:
        return locks.acquire(sweep.folder / "submit.lock", blocking=False)
    except BlockingIOError:
        raise UsageError(f"another process is submitting {sweep.folder.name}.") from None


def _secrets_for(runs: Iterable[Run], given: Mapping[str, str] | None) -> dict[str, str]:
    available, names = ChainMap(dict(given or {}), os.environ), list[str]()
    for run in runs:
        if missing := [name for name in run.record.secrets if not available.get(name)]:
            raise UsageError(
                f"the secret {', '.join(missing)} is not set. A run stores no secret: export it, then submit."
            )
        names += (*run.record.secrets, *run.record.optional_secrets)
    return {name: available[name] for name in names if available.get(name)}


def _wait_for_earlier_run(run: Run, log: Log) -> None:
    """Waits for the run that `after` names, unless the scheduler can do that itself."""
    after = run.record.after
    if not after or not after.run_dir:
        return
    earlier = Run.open(Path(after.run_dir))
    current = status(earlier)
    if not current.state.is_over and not (
        after.job_ids and after.cluster == run.record.cluster and cluster_of(run).follows_itself()
    ):
        log(f"Waiting for {earlier.folder.name} to end.")
        current = wait(earlier)
    # A scheduler may have forgotten a failed job, and Slurm then takes `afterok` as met.
    bad = [stage for stage in current.stages if stage.state.is_over and stage.state is not State.SUCCEEDED]
    if bad and run.record.dependency == "afterok":
        raise UsageError(
            f"after={earlier.folder.name}: its stage {bad[0].name} is {bad[0].state}, and dependency=afterok, "
            "so nothing was submitted."
        )


def _submit_one_by_one(sweep: Sweep, secrets: Mapping[str, str] | None, log: Log) -> None:
    """Submits the shared run, then each point when there is room. A second call goes on where the first ended."""
    waiting = [run for run in sweep.runs if _is_unsent(run) and not run.cancelled]
    if not waiting:
        raise UsageError(f"{sweep.folder.name} has been submitted already.")
    secrets = _secrets_for(waiting, secrets)
    active = [point.run for point in sweep.points if point.run.job_ids() and not _is_unsent(point.run)]
    awaited, ended = sweep.shared, _Ended(waiting)
    for run in waiting:
        if awaited and run is not awaited:
            # Here, and not within `submit`: the sweep may be cancelled meanwhile.
            log(f"Waiting for {awaited.folder.name} to end.")
            ended.wait_until_fewer([awaited], 1)
            awaited = None
        if sweep.max_parallel:
            active = ended.wait_until_fewer(active, sweep.max_parallel)
        while not (run.cancelled or ended.keep_from_starting(run)):
            try:
                submit(run, secrets, log)
            except UsageError:
                if not run.cancelled:
                    raise
                break
            except ClusterError as error:
                if not (active and cluster_of(run).is_full(error)):
                    raise
                log(f"The cluster has no room for {run.folder.name}. Waiting for a point to end.")
                active = ended.wait_until_fewer(active, len(active))
                continue
            log(f"Submitted {run.folder.name}.")
            if run is not sweep.shared:
                active.append(run)
            break


def _is_unsent(run: Run) -> bool:
    """A resumed run keeps the job ids of the stages that have succeeded."""
    left = [name for name in run.stage_names if not records.is_final(records.read_record(run.folder / name))]
    return bool(left) and not any(map(run.job_id, left))


class _Ended:
    """Waits for a sweep's runs, and notes if one of `ours` has met the budget. Others may have had a smaller one."""

    def __init__(self, ours: Iterable[Run]) -> None:
        self._ours = {run.folder for run in ours}
        self._over_budget: str | None = None

    def wait_until_fewer(self, runs: list[Run], limit: int) -> list[Run]:
        """Waits until fewer than `limit` of the runs are going, and returns those that may still be."""
        pause = 0.2
        while len(runs) >= limit:
            found = _retry_statuses(runs)
            ours = (status for run, status in zip(runs, found, strict=True) if run.folder in self._ours)
            reasons = (stage.reason for status in ours for stage in status.stages)
            self._over_budget = next(filter(budget.is_the_cause, reasons), self._over_budget)
            runs = _not_over(runs, found)
            if len(runs) >= limit:
                pause = min(cluster_of(runs[0]).poll_seconds, pause * 1.3)
                time.sleep(pause)
        return runs

    def keep_from_starting(self, run: Run) -> bool:
        """Skips the run if the budget is met. Its jobs would skip themselves, but starting an instance costs money."""
        if not self._over_budget or cluster_of(run).single_machine:
            return False
        for folder in (run.folder / name for name in run.stage_names):
            if not records.is_final(record := records.read_record(folder)):
                outcome = {"state": State.SKIPPED.value, "reason": budget.not_started(self._over_budget)}
                own = {"at_fault": folder.name, "round": records.round_of(folder)}
                records.write_record(folder, {"attempts": [], **(record or {}), **outcome, **own})
        return True


def _not_over(runs: Sequence[Run], found: Sequence[RunStatus]) -> list[Run]:
    return [run for run, current in zip(runs, found, strict=True) if not current.state.is_over]


@overload
def status(run: Run) -> RunStatus: ...
@overload
def status(run: Sweep) -> SweepStatus: ...
def status(run: Run | Sweep) -> RunStatus | SweepStatus:
    """Returns the state of a run and its stages, or of a sweep and its points."""
    return _combined(run, statuses(run.runs, in_full=isinstance(run, Run)))


def _combined(target: Run | Sweep, found: Sequence[RunStatus]) -> RunStatus | SweepStatus:
    return SweepStatus.of(target, found) if isinstance(target, Sweep) else found[0]


def statuses(runs: Sequence[Run], *, in_full: bool = False) -> list[RunStatus]:
    """Returns each run's status from one listing of its cluster. `in_full` asks about each run, for every detail."""
    ids = [run.job_ids() for run in runs]
    observed = _observe(runs, in_full)
    found = []
    for run, ids_before in zip(runs, ids, strict=True):
        with suppress(PrivacyError):  # a colleague may look at a run that only its owner can close
            sources.follow_jobs(run, observed[run.folder])
        current = run_status(run, observed[run.folder])
        # A run that was submitted meanwhile has an id that the listing lacks, and would count as gone.
        found += [current] if run.job_ids() == ids_before else statuses([run], in_full=in_full)
    return found


def _observe(runs: Sequence[Run], in_full: bool) -> dict[Path, Mapping[str, Observation]]:
    observed: dict[Path, Mapping[str, Observation]] = {run.folder: {} for run in runs}
    for group in _by_cluster(run for run in runs if not is_settled(run)):
        cluster = cluster_of(group[0])
        answers = map(cluster.observe, group) if in_full else cluster.observe_many(group)
        observed.update(zip((run.folder for run in group), answers, strict=True))
    return observed


def _by_cluster(runs: Iterable[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        groups[f"{run.record.cluster} {run.record.cluster_settings}"].append(run)
    return list(groups.values())


def _retry_statuses(runs: Sequence[Run], in_full: bool = False) -> list[RunStatus]:
    """Returns `statuses`, and retries while the scheduler is briefly unreachable."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return statuses(runs, in_full=in_full)
        except ClusterError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def watch(target: Run | Sweep) -> Iterator[list[RunStatus]]:
    """Yields the statuses of the runs at growing intervals, until all are over."""
    is_single, name = isinstance(target, Run), target.folder.name
    pause, longest = 0.1, max(0 if is_single else 1, cluster_of(target.runs[0]).poll_seconds)
    is_submitting, found = _is_being_submitted(target), statuses(target.runs, in_full=is_single)
    while True:
        if is_single and not found[0].submitted:
            raise UsageError(f"{name} has not been submitted. Use the verb `submit` first.")
        yield found
        if state_of(found).is_over:
            return
        if not is_submitting and all(run.state.is_over or not run.submitted for run in found):
            count = sum(not run.submitted for run in found)
            raise UsageError(f"{count} runs of {name} have not been submitted. Use the verb `submit`.")
        time.sleep(pause)
        pause = min(longest, pause * 1.15)
        is_submitting, found = _is_being_submitted(target), _retry_statuses(target.runs, is_single)


def _is_being_submitted(target: Run | Sweep) -> bool:
    """Returns whether a process is submitting this sweep's runs."""
    try:
        if isinstance(target, Sweep):
            _submit_lock(target).close()
    except UsageError:
        return True
    return False


@overload
def wait(run: Run, timeout: float | None = None) -> RunStatus: ...
@overload
def wait(run: Sweep, timeout: float | None = None) -> SweepStatus: ...
def wait(run: Run | Sweep, timeout: float | None = None) -> RunStatus | SweepStatus:
    """Blocks until the run or sweep is over, however it ends. A `TimeoutError` leaves it going."""
    started = time.monotonic()
    for found in watch(run):
        state = state_of(found)
        if timeout is not None and not state.is_over and time.monotonic() - started >= timeout:
            raise TimeoutError(f"{run.folder.name} is still {state} after {timeout:g} seconds.")
    return _combined(run, found)


@overload
def cancel(run: Run, now: bool = False) -> RunStatus: ...
@overload
def cancel(run: Sweep, now: bool = False) -> SweepStatus: ...
def cancel(run: Run | Sweep, now: bool = False) -> RunStatus | SweepStatus:
    """Ends all jobs of a run or sweep. A running stage takes a last checkpoint, unless `now`. Results stay."""
    cluster = cluster_of(run.runs[0])
    _refuse_a_copy(run.runs[0], "cancel")
    unfinished = [each for each in reversed(run.runs) if not is_settled(each)]
    if isinstance(run, Sweep) and not cluster.shares_files:
        unfinished = _not_over(unfinished, statuses(unfinished))  # only the cluster knows which have ended
    # All marks come first, so that whatever starts in this very moment sees its own.
    for each in unfinished:
        cancellation.mark(each.folder, 0 if now else cluster_of(each).grace_for(each))
    if isinstance(run, Sweep):
        for group in _by_cluster(unfinished):
            cluster_of(group[0]).cancel_many(group)
        for group in _by_cluster(each for each in run.runs if each not in unfinished):
            cluster_of(group[0]).cancel_finished(group)
        return status(run)
    try:
        cluster.cancel(run)
    except ClusterError:
        if not is_settled(run):
            run.unmark_cancelled()
            raise
    return status(run)


def fetch(run: Run | Sweep, stage: str | None = None) -> dict[Path, list[str]]:
    """Brings records, metrics, logs and outputs from a remote cluster. Returns the stages' names by run folder."""
    wanted = run.select(stage)
    sent = [(each, stages) for each, stages in wanted if each is run or each.job_ids()]
    failures = []
    for each, stages in sent:
        try:
            cluster = cluster_of(each)
            with sources.fetching(each, {} if cluster.shares_files else _observe([each], True)[each.folder]):
                cluster.fetch(each, stages)
        except ClusterError as error:
            if each is run:
                raise
            failures.append(f"{each.folder.name}: {error}")
            # One point must not hold up the others, but a cluster that is away would fail each, and slowly.
            if len(failures) == 1:
                status(run)
    if failures:
        raise ClusterError(f"{len(failures)} of {len(sent)} runs were not fetched, first {failures[0]}")
    return {each.folder: stages for each, stages in wanted}
