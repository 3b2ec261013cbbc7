"""Reopens a run that has ended: plans it again from its saved config, and rewrites the stages that are left."""

import io
import os
import shutil
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from launcher.agent import checkpoints, records
from launcher.agent.contract import RUNTIME_FILE
from launcher.agent.files import write_atomically
from launcher.agent.records import State
from launcher.agent.spec import JobSpec
from launcher.clusters.registry import cluster_of
from launcher.config.changes import Change, changes, refused_changes
from launcher.config.compose import Collection
from launcher.config.hyperpod import our_path
from launcher.config.overrides import Override
from launcher.config.saving import saved_config
from launcher.config.validate import Draft
from launcher.plan import After, Job, LocalCode, Plan
from launcher.planning import inspection, preflight
from launcher.planning.schema import Config
from launcher.rendering import to_json
from launcher.runs import locks, sources
from launcher.runs.edits import edits_to_keep
from launcher.runs.run import RECORD_FILE, Run, RunRecord
from launcher.runs.runtime import runtime_archive
from launcher.runs.snapshot import Snapshot
from launcher.runs.spent import Spent, runs_on_one_budget
from launcher.runs.status import RunStatus, run_status
from launcher.runs.sweep import Sweep
from launcher.runs.writing import mode_of
from launcher.settings.base import SCRIPT_KEY, config_key
from launcher.settings.dotted import get
from launcher.settings.token_batch import TOKENS_KEY
from launcher.verbs import launching
from launcher.verbs.earlier_runs import EarlierRun, load_yaml
from launcher.verbs.launching import Written
from launcher.verbs.repeating import CODE_KEYS, literal, older_code, sections_with, use_own_code
from validations import signed_urls
from validations.errors import ConfigError, Fault, UsageError, refuse
from validations.parallelism import divisors

_BATCH_KEYS = ("global_batch_size", "train_batch_size", "accumulate_grad_batches", "tokens_per_step")
_WINDING_DOWN_SECONDS = 90


def lock(run: Run | Sweep, arguments: Sequence[str] = ()) -> IO[bytes]:
    """Takes the lock to hold from `reopen` until the run is submitted, so that two resumes cannot both go ahead."""
    if "dry_run=true" in arguments:
        return io.BytesIO()
    try:
        return locks.acquire(run.folder / "resume.lock")
    except OSError as error:
        raise _unwritable(run.folder, error) from error


@dataclass(frozen=True)
class Ended:
    """Holds a run that has ended, and the records that only the cluster has."""

    run: Run
    status: RunStatus
    remote_records: Mapping[str, Mapping[str, Any]]

    @classmethod
    def of(cls, run: Run) -> "Ended":
        return cls(run, *_wait_for_end(run))

    @property
    def has_work_left(self) -> bool:
        return len(_succeeded(self.status)) < len(self.status.stages)


@dataclass(frozen=True)
class Rewrite:
    """Holds the new files of a resume that has passed every check."""

    ended: Ended
    config: Config
    plan: Plan
    files: Mapping[str, str]
    snapshots: Mapping[str, Snapshot]

    def carry_out(self) -> None:
        run = self.ended.run
        try:
            # A new source may be more private than those of the launch.
            with sources.closed(run.folder, sources.readers_for([self.plan])):
                _rewrite(run, self.plan, self.files, self.snapshots, self.ended.remote_records)
        except OSError as error:
            raise _unwritable(run.folder, error) from error


def reopen(run: Run, arguments: Sequence[str], command: Sequence[str]) -> Written[Run] | None:
    """Makes the run ready for `submit`, or returns None if every stage has succeeded. A refusal changes nothing.

    Neither does `dry_run=true`.
    """
    ended = Ended.of(Run.open(run.folder))
    if not (ended.has_work_left or arguments):
        return None
    config, plan = plan_again(ended, arguments)
    if not ended.has_work_left:
        return None
    spent = spent_by(runs_on_one_budget(ended.run) if plan.budget else (), [ended], [plan])
    rewrite = prepare(ended, config, plan, arguments, command, spent)
    if not config.launch.dry_run:
        rewrite.carry_out()
    return Written(Run.open(run.folder), [rewrite.plan], config.launch, config.secrets())


def spent_by(runs: Sequence[Run], ended: Sequence[Ended], plans: Sequence[Plan]) -> Spent:
    remote = {
        each.run.folder / name: record for each in ended for name, record in each.remote_records.items()
    }
    return Spent.of(runs, remote, max(plan.highest_price for plan in plans))


def plan_again(ended: Ended, arguments: Sequence[str]) -> tuple[Config, Plan]:
    """Plans the run with these overrides, and refuses those that would spoil its work."""
    run, status, kept = ended.run, ended.status, _succeeded(ended.status)
    saved = load_yaml(run.folder / "config.yaml")
    typed = _parse_overrides(run, arguments)
    config, plan = _plan(run, typed, kept)
    if same_batch := list(_keeping_batches(run, plan, status, typed)):
        # The stage's own arithmetic may not allow it, and then there is a warning.
        with suppress(ConfigError):
            config, plan = _plan(run, [*typed, *same_batch], kept)
    found = [
        change
        for change in changes(saved, saved_config(config), typed)
        if not _is_pinned(change, typed) and not signed_urls.is_renewal(change.old, change.new)
    ]
    finished = {stage.name for stage in config.stages} - (set(run.stage_names) - kept)
    refuse(
        [
            *refused_changes(found, config, finished, _with_checkpoints(run, status)),
            *_check_folders(run, plan, status),
        ]
    )
    return config, plan


def prepare(
    ended: Ended, config: Config, plan: Plan, arguments: Sequence[str], command: Sequence[str], spent: Spent
) -> Rewrite:
    """Runs the checks before the queue, and renders the stages that are left."""
    run, status, kept = ended.run, ended.status, _succeeded(ended.status)
    saved, typed = load_yaml(run.folder / "config.yaml"), _parse_overrides(run, arguments)
    first = JobSpec.read(run.folder / run.stage_names[0])
    plan = replace(
        spent.carried_into(plan),
        jobs=tuple(
            _as_resumed(job, run, _with_checkpoints(run, status))
            for job in plan.jobs
            if job.name in run.stage_names
        ),
        kept=kept,
        round=1 + max(records.round_of(run.folder / stage) for stage in run.stage_names),
        after=plan.after or _still_awaited(run, status),
        sweep=run.record.sweep,
        borrowed=first.borrowed,
        taken=run.record.taken,
        hub_as_of=run.record.hub_as_of,
    )
    refuse(spent.faults(plan))
    renewed = {
        stage.name for stage in config.stages if stage.key in sections_with(typed, (*CODE_KEYS, "function"))
    }
    snapshots = inspection.snapshots_of(job for job in plan.to_run if job.name in renewed)
    warnings = preflight.before_launch([(config, replace(plan, jobs=plan.to_run))])
    warnings = [*warnings, *_batch_warnings(run, plan, status), *_code_warnings(plan, saved, renewed)]
    warnings += filter(None, [older_code(run)])
    plan = inspection.completed(config, plan, snapshots, warnings)
    rendered = launching.render(config, plan, command, datetime.now(UTC))
    files = {name: text for name, text in rendered.items() if name.partition("/")[0] not in kept}
    for name in edits_to_keep(run.folder, files):
        del files[name]
    return Rewrite(ended, config, plan, files, snapshots)


def _wait_for_end(run: Run) -> tuple[RunStatus, dict[str, Mapping[str, Any]]]:
    """Returns the status of a run that has ended, and the records that only the cluster has.

    The scheduler is always asked, since a job goes on for a moment after writing its record.
    """
    cluster_of(run).recover_records(run)
    deadline = time.monotonic() + _WINDING_DOWN_SECONDS
    while True:
        observed = cluster_of(run).observe(run)
        status = run_status(run, observed)
        done = _succeeded(status)
        if all(
            s.state.is_over or (name in done and s.state is State.PENDING) for name, s in observed.items()
        ):
            return status, {name: seen.record for name, seen in observed.items() if seen.record}
        if not (status.state.is_over or run.cancelled) or time.monotonic() > deadline:
            stage = next((s for s in status.stages if not s.state.is_over), None)
            detail = f": {stage.name} is {stage.state}" if stage else ""
            reason = f" ({stage.reason})" if stage and stage.reason else ""
            raise UsageError(
                f"{run.folder.name} is still going{detail}{reason}. Use `wait` or `cancel` first."
            )
        time.sleep(0.3)


def _succeeded(status: RunStatus) -> frozenset[str]:
    return frozenset(stage.name for stage in status.stages if stage.state is State.SUCCEEDED)


def _parse_overrides(run: Run, arguments: Sequence[str]) -> list[Override]:
    typed = [Override.parse(word) for word in arguments if word != f"cluster={run.record.cluster}"]
    cure = "Set single keys, such as cluster.partition or recipes.trainer.num_nodes, or launch a new run"
    refuse(
        Fault(override.key, "chooses a whole config, and a run keeps its own", cure, override.text)
        for override in typed
        if Collection().selects_group(override)
    )
    return typed


def _plan(run: Run, typed: Sequence[Override], kept: Container[str]) -> tuple[Config, Plan]:
    composed = replace(Collection(run.folder).compose(()), resumes=True)
    composed.tree.update(base_results_dir=literal(run.folder.parent), after=None)
    earlier = EarlierRun(run)
    use_own_code(composed.tree, earlier, typed)
    holders = [run, *([earlier.shared.run] if earlier.shared else [])]
    known = {
        s.name: s.fingerprint
        for one in holders
        for s in one.record.stages
        if one is not run or s.name in kept
    }
    keys = [".".join(our_path(override.path)) for override in typed]
    drafted, record = Draft(composed, typed), run.record
    return launching.plan_draft(drafted, "", None, record.run_id, keys, record.outside, known)


def _as_resumed(job: Job, run: Run, with_checkpoints: Container[str]) -> Job:
    """Keeps the job's edges. One that goes on from checkpoints of other settings has no exact fingerprint."""
    then = run.stage(job.name)
    is_as_begun = then.fingerprint.is_exact and then.fingerprint.value == job.fingerprint.value
    is_exact = job.fingerprint.is_exact and (is_as_begun or job.name not in with_checkpoints)
    return replace(job, depends_on=then.depends_on, fingerprint=replace(job.fingerprint, is_exact=is_exact))


def _is_pinned(change: Change, typed: Sequence[Override]) -> bool:
    """Returns whether `_plan` made this change, and not the user."""
    ours = change.key in ("base_results_dir", "git.commit") or change.key.partition(".")[2] in (
        *CODE_KEYS,
        "grpo.function",
    )
    return ours and all(override.key != change.key for override in typed)


def _with_checkpoints(run: Run, status: RunStatus) -> set[str]:
    return {
        stage.name
        for stage in status.stages
        if any(attempt["checkpoint"] is not None for attempt in stage.history)
        or checkpoints.complete(run.folder / stage.name / "checkpoints")
    }


def _check_folders(run: Run, plan: Plan, status: RunStatus) -> Iterator[Fault]:
    if run.folder.name != run.record.run_id:
        yield Fault(
            "RUN", "its folder has been renamed", f"Name it {run.record.run_id} again", run.folder.name
        )
    begun = {stage.name for stage in status.stages if stage.attempts}
    for job in plan.jobs:
        if job.name in begun and job.storage != JobSpec.read(run.folder / job.name).storage:
            cure = "To use another disk, move the stage's checkpoints/ there and leave a link in its place"
            yield Fault("exp_manager.exp_dir", f"{job.name} has its folders already", cure)


def _still_awaited(run: Run, status: RunStatus) -> After | None:
    after = run.record.after
    if after and after.run_dir and not any(stage.attempts for stage in status.stages):
        return After((), Path(after.run_dir), after.cluster)
    return None


def _changed_batches(
    run: Run, plan: Plan, status: RunStatus, key: str = "model.global_batch_size"
) -> Iterator[tuple[Job, int, int]]:
    """Yields each unfinished job whose checkpoints have another global batch, with the old and the new size."""
    begun = _with_checkpoints(run, status) - _succeeded(status)
    for job in plan.jobs:
        if job.name in begun and (file := run.folder / job.name / "config.yaml").exists():
            old, new = (get(config, key) for config in (load_yaml(file), job.config))
            if old and new and old != new:
                yield job, old, new


def _keeping_batches(
    run: Run, plan: Plan, status: RunStatus, typed: Sequence[Override]
) -> Iterator[Override]:
    """Yields the overrides that keep a stage's batch on other hardware, unless the user asks for another."""
    for job, old, new in _changed_batches(run, plan, status):
        key, size = config_key(job.name), get(job.config, "model.train_batch_size")
        passes = get(job.config, "trainer.accumulate_grad_batches")
        is_asked_for = key in sections_with(typed, _BATCH_KEYS)
        if size and passes and not is_asked_for and old % (ranks := new // (size * passes)) == 0:
            fitting = max(divisor for divisor in divisors(old // ranks) if divisor <= size)
            yield Override("", f"{key}.model.global_batch_size", str(old))
            yield Override("", f"{key}.model.train_batch_size", str(fitting))
    for job, old, _ in _changed_batches(run, plan, status, TOKENS_KEY):
        if (key := config_key(job.name)) not in sections_with(typed, _BATCH_KEYS):
            # Only a recipe's own number moves unasked, and it may still grow to give each rank a row.
            yield Override("", f"{key}.{TOKENS_KEY}", str(old))
            yield Override("", f"{key}.model.fit_tokens_per_step", "true")


def _batch_warnings(run: Run, plan: Plan, status: RunStatus) -> Iterator[str]:
    for job, old, new in _changed_batches(run, plan, status):
        yield f"the global batch of {job.name} goes from {old} to {new}; no example is skipped or repeated."
    for job, old, new in _changed_batches(run, plan, status, TOKENS_KEY):
        yield f"a step of {job.name} goes from {old} to {new} tokens; no example is skipped or repeated."


def _code_warnings(plan: Plan, saved: Mapping[str, Any], renewed: Container[str]) -> Iterator[str]:
    """Warns if the original script has changed, since the user may expect the resume to run that."""
    for job in plan.to_run:
        key = SCRIPT_KEY if saved.get(SCRIPT_KEY) else config_key(job.name)
        given = get(saved, f"{key}.entry_script")
        if given and job.name not in renewed and isinstance(job.code, LocalCode) and job.code.entry:
            with suppress(OSError):
                if Path(given).expanduser().read_bytes() != job.code.entry.read_bytes():
                    yield (
                        f"{key}.entry_script: {given} differs from the run's own copy, and the copy is what runs. "
                        f"To take it anew, resume with {key}.entry_script={given}."
                    )


def _rewrite(
    run: Run,
    plan: Plan,
    files: Mapping[str, str],
    snapshots: Mapping[str, Snapshot],
    remote_records: Mapping[str, Mapping[str, Any]],
) -> None:
    """Writes the new files. If this is cut short, the run cannot be submitted yet, and can be resumed again."""
    folder = run.folder
    for stage, record in remote_records.items():
        if not records.is_final(records.read_record(folder / stage)):
            records.write_record(folder / stage, record)
    run.mark_cancelled()
    for stage, snapshot in snapshots.items():
        _replace_code(snapshot, folder / stage / "code")
    # The files that are rendered now go with this release's agent. Writing in place would change it for all
    # runs of a sweep, which share one file by hard links.
    write_atomically(folder / RUNTIME_FILE, runtime_archive())
    for name, text in files.items():
        if name not in (RECORD_FILE, "launcher_cmd.log"):
            write_atomically(
                folder / name, text.encode(errors="surrogateescape"), parents=True, mode=mode_of(text)
            )
    with (folder / "launcher_cmd.log").open("a", encoding="utf-8", errors="surrogateescape") as log:
        log.write(files["launcher_cmd.log"])
    new = RunRecord.model_validate_json(files[RECORD_FILE])
    # Code that was not renewed comes from the run's copy now, and `rerun` wants to know its original.
    stages = tuple(
        run.stage(stage.name)
        if stage.name in plan.kept
        else stage.model_copy(update={} if stage.name in snapshots else {"code": run.stage(stage.name).code})
        for stage in new.stages
    )
    new = new.model_copy(update={"stages": stages, "created": run.record.created})
    write_atomically(folder / RECORD_FILE, to_json(new.saved()))
    for name in (*(f"{job.name}/job_id" for job in plan.to_run), "submitted", "host"):
        (folder / name).unlink(missing_ok=True)
    run.unmark_cancelled()


def _replace_code(snapshot: Snapshot, code: Path) -> None:
    """Copies the code over the old copy, since a script runs in that and may have left its work there."""
    draft = code.with_name(".code.draft")
    shutil.rmtree(draft, ignore_errors=True)
    snapshot.copy_to(draft)
    shutil.copytree(draft, code, dirs_exist_ok=True, copy_function=os.replace)
    shutil.rmtree(draft)


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write to {folder}: {error}. Mend that, then resume again.")
