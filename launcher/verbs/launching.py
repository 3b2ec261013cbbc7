"""The verb `launch`, up to the run folder: compose, validate, plan, render, write."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

from launcher.agent import records
from launcher.config.catalogue import model_named
from launcher.config.compose import Collection, Composed
from launcher.config.overrides import Override
from launcher.config.saving import saved_command, saved_config
from launcher.config.screening import carry_signed_urls, leaks_in, overlaps
from launcher.config.validate import Draft
from launcher.plan import After, Fingerprint, Outside, Plan
from launcher.planning import preflight
from launcher.planning.edges import awaiting
from launcher.planning.inspection import completed, snapshots_of, warnings_in
from launcher.planning.outside import outside_stages
from launcher.planning.oversight import budget_warnings
from launcher.planning.planner import Planner
from launcher.planning.repository import References, git_code
from launcher.planning.schema import Config, LaunchSettings
from launcher.rendering import to_json, to_yaml
from launcher.runs.edits import DIGESTS_FILE, digests
from launcher.runs.files import stage_files
from launcher.runs.names import random_suffix
from launcher.runs.run import RECORD_FILE, Run, RunRecord, find_runs
from launcher.runs.snapshot import Snapshot
from launcher.runs.sweep import RunOrSweep, Sweep
from launcher.runs.writing import write_run
from launcher.settings.dotted import copy_tree
from launcher.stages.base import Stage
from validations.errors import ConfigError, Fault, UsageError, refuse
from validations.secrets import Secret

if TYPE_CHECKING:
    from launcher.verbs.earlier_runs import EarlierRun
    from launcher.verbs.from_run import FromRun


@dataclass(frozen=True)
class Written(Generic[RunOrSweep]):
    """A run or a sweep that lies in its folder, ready to be submitted."""

    target: RunOrSweep
    plans: Sequence[Plan]
    """There is one for each of `target.runs`, or after a resume for each of those that has work left."""
    settings: LaunchSettings
    given_secrets: Sequence[Secret]
    """The config gave these. They are in memory only."""

    @property
    def secrets(self) -> dict[str, str]:
        return {secret.variable: secret.value for secret in self.given_secrets}

    @property
    def warnings(self) -> list[str]:
        own: list[str] = [warning for plan in self.plans for warning in warnings_in(plan)]
        return [*dict.fromkeys(own), *budget_warnings(self.plans)]


class RepeatDraft(Draft):
    """Holds the draft of a run that repeats another, by `rerun` or by `--config-path`."""

    previous: "EarlierRun"
    is_rerun: bool
    keeps_from_run: bool
    warnings: list[str]
    note: str


class Drafter:
    """Applies overrides to a collection of configs. Hydra composes only once for each choice of groups."""

    def __init__(self, collection: Collection) -> None:
        self._selects = cache(collection.selects_group)
        self._compose: Callable[[tuple[Override, ...]], Composed] = cache(collection.compose)
        path = collection.config_path
        is_a_run = path and collection.config_name == "config" and (path / RECORD_FILE).is_file()
        self._run = Run.open(path) if path and is_a_run else None

    def draft(self, overrides: Sequence[Override], rerun_of: str | None = None) -> Draft:
        """`rerun_of` has the words that name the collection's run, if this is the verb `rerun`."""
        composed = self._compose(tuple(filter(self._selects, overrides)))
        values = [override for override in overrides if not self._selects(override)]
        if self._run is None:
            return Draft(composed, values)
        from launcher.verbs import repeating
        from launcher.verbs.earlier_runs import EarlierRun

        previous, tree, warnings = EarlierRun(self._run), copy_tree(composed.tree), list[str]()
        if rerun_of:
            warnings += repeating.use_todays_code(tree, previous, overrides)
        else:
            repeating.use_own_code(tree, previous, overrides)
            repeating.use_own_commits(tree, previous, overrides)
            tree["reuse"] = False
        drafted = RepeatDraft(replace(composed, tree=tree), values)
        drafted.previous, drafted.is_rerun, drafted.warnings = previous, bool(rerun_of), warnings
        drafted.keeps_from_run = all(override.key != "from_run" for override in overrides)
        drafted.note = (
            f"This run is a rerun of {rerun_of}."
            if rerun_of
            else f"This run repeats {self._run.folder.name}."
        )
        return drafted


def draft(arguments: Sequence[str], collection: Collection) -> Draft:
    return Drafter(collection).draft([Override.parse(argument) for argument in arguments])


def draft_rerun(target: Run | Sweep, arguments: Sequence[str]) -> Draft:
    """Drafts a run from its saved config. It goes beside the old one, unless that is someone else's."""
    from launcher.verbs.earlier_runs import run_or_best_point
    from launcher.verbs.repeating import literal

    run, words = run_or_best_point(target)
    is_mine = run.folder.stat().st_uid == os.getuid() and os.access(run.folder.parent, os.W_OK)
    typed = [Override.parse(argument) for argument in arguments]
    if is_mine and all(override.key != "base_results_dir" for override in typed):
        typed.append(Override("", "base_results_dir", literal(run.folder.parent)))
    return Drafter(Collection(run.folder)).draft(typed, words)


def plan_draft(
    drafted: Draft,
    suffix: str,
    references: References | None = None,
    run_id: str | None = None,
    renewed: Sequence[str] = (),
    outside: Sequence[Outside] = (),
    known: Mapping[str, Fingerprint] | None = None,
) -> tuple[Config, Plan]:
    """Validates and plans, or raises one ConfigError with every fault that can be seen.

    A resume gives the `run_id`, and as `renewed` the keys that were typed anew. It also gives the stages of its
    `from_run` as `outside`, and the fingerprints of the stages that it keeps as `known`.
    """
    drafted.resolve()
    faults = carry_signed_urls(drafted.tree, renewed if run_id else None)
    references = references or References()
    if isinstance(drafted, RepeatDraft) and drafted.keeps_from_run:
        outside = drafted.previous.own_outside()
    is_known = run_id is not None or (isinstance(drafted, RepeatDraft) and drafted.keeps_from_run)

    def stages_before(launch: LaunchSettings) -> Sequence[Stage[Any]]:
        return outside_stages(
            outside if is_known or not launch.from_run else _from_run(launch, references).outside
        )

    drafted.stages_before = stages_before
    checked = drafted.validate()
    config = checked.config
    faults += checked.faults
    for leak in leaks_in(config, with_cluster=checked.complete):
        # What an earlier release has stored in clear stays as it is, so that the run can go on.
        if run_id and not overlaps(leak.key, config.typed):
            config = replace(config, stored_secrets=(*config.stored_secrets, leak.warning()))
        else:
            faults.append(leak.fault())
    faults += _conflicting_secrets(config)
    after = _after(config, faults)
    from_run = None if is_known or not config.launch.from_run else _from_run(config.launch, references)
    if from_run:
        outside = from_run.outside
        pinned = config.launch.model_copy(update={"from_run": str(from_run.earlier.run.folder)})
        config = replace(config, launch=pinned)
    git = git_code(config, faults, references)
    planner = Planner(
        config,
        model_named,
        faults,
        git,
        outside=outside,
        known=known or {},
        stamps=references.stamps,
        findings=references.findings,
    )
    if not checked.complete:
        planner.stages()
        raise ConfigError(planner.faults)
    plan = planner.plan(suffix, after, run_id)
    return config, from_run.checked(config, plan) if from_run else plan


def _from_run(launch: LaunchSettings, references: References) -> "FromRun":
    from launcher.verbs.from_run import FromRun

    key = (str(launch.from_run), launch.base_results_dir)
    if key not in references.runs:
        references.runs[key] = FromRun.find(key[0], Path(key[1]))
    found: FromRun = references.runs[key]
    return found


def _with_earlier_work(drafted: Draft, config: Config, plan: Plan) -> tuple[Plan, list[str]]:
    """Returns the plan with the stages that need not run, and the warnings on how it differs from what it repeats."""
    warnings: list[str] = []
    is_rerun = isinstance(drafted, RepeatDraft) and drafted.is_rerun
    if is_rerun or config.launch.reuse:
        from launcher.verbs.reusing import with_reuse

        plan = with_reuse(
            config, plan, drafted.previous if isinstance(drafted, RepeatDraft) and is_rerun else None
        )
    if isinstance(drafted, RepeatDraft):
        from launcher.verbs.repeating import differences

        old, first = drafted.previous.run, plan.jobs[0]
        warnings = drafted.warnings if is_rerun else differences(drafted.previous, plan)
        jobs = (replace(first, notes=(drafted.note, *first.notes)), *plan.jobs[1:])
        plan = replace(
            plan, jobs=jobs, commits_from=old.folder, hub_as_of=old.record.hub_as_of or old.record.created
        )
    return plan, warnings


class RunWriter:
    """Writes planned runs to their folders. Runs of one writer share their runtime and the listing of their code."""

    def __init__(self) -> None:
        self.now = datetime.now(UTC)
        self.runs: list[Run] = []
        self.plans: list[Plan] = []
        self._snapshot = cache(Snapshot.of)

    def write(
        self,
        config: Config,
        plan: Plan,
        command: Sequence[str],
        warnings: Sequence[str],
        shared: Plan | None = None,
    ) -> None:
        """Writes one run. `shared` is the plan of a sweep's shared stages, whose output this run takes."""
        snapshots = snapshots_of(plan.jobs, self._snapshot)
        plan = completed(config, plan, snapshots, warnings, shared)
        runtime_from = self.runs[0].folder if self.runs else None
        files = render(config, plan, command, self.now)
        self.runs.append(write_run(plan, files, snapshots, runtime_from, config.cluster.shares_files))
        self.plans.append(plan)


def write(
    drafted: Draft, command: Sequence[str], new_suffix: Callable[[], str] = random_suffix
) -> Written[Run]:
    """Checks and writes a single run, under another suffix if its folder is taken."""
    while True:
        config, plan = plan_draft(drafted, new_suffix())
        plan, warnings = _with_earlier_work(drafted, config, plan)
        warnings = [*warnings, *preflight.before_launch([(config, replace(plan, jobs=plan.to_run))])]
        with suppress(FileExistsError):
            writer = RunWriter()
            writer.write(config, plan, command, warnings)
            return Written(writer.runs[0], writer.plans, config.launch, config.secrets())


def render(config: Config, plan: Plan, command: Sequence[str], now: datetime) -> Mapping[str, str]:
    """Returns the text of every file of the run but the code, by its path. The plan must be `completed`."""
    record = RunRecord.of(plan, config.cluster_name, config.cluster.settings, now.isoformat())
    files = {
        **stage_files(plan),
        **(config.cluster.render(plan) if plan.to_run else {}),
        **preflight.saved(preflight.checks_of(config, replace(plan, jobs=plan.to_run))),
        "config.yaml": to_yaml(saved_config(config)),
        "launcher_cmd.log": saved_command(command, config.secrets()) + "\n",
    }
    files |= {DIGESTS_FILE: digests(files), RECORD_FILE: to_json(record.saved())}
    refuse(
        Fault(
            secret.variable,
            f"is a secret, but another key holds its value too, so it would be written to {name}",
            f"Let the job read ${secret.variable} from its environment instead. "
            f"For a variable that is no secret, add not_secret=env_vars.{secret.variable}",
        )
        for secret in config.secrets()
        for name in [next((name for name, text in files.items() if secret.value in text), None)]
        if name and secret.is_distinctive
    )
    return files


def _conflicting_secrets(config: Config) -> list[Fault]:
    values = {secret.variable: secret.value for secret in config.secrets()}
    return [
        Fault(
            secret.variable,
            "is given two different values",
            "A run has one value for each secret; set it once",
        )
        for secret in config.secrets()
        if values[secret.variable] != secret.value
    ]


def _after(config: Config, faults: list[Fault]) -> After | None:
    reference = config.launch.after
    if not reference:
        return None
    try:
        run = find_runs(reference, Path(config.launch.base_results_dir))[-1]
    except UsageError:
        return After((reference,))  # the back end says whether this can be one of its jobs
    if not run.job_ids():
        faults.append(Fault("after", "that run has not been submitted", "Submit it first", reference))
    unfinished = [
        job_id
        for stage, job_id in run.job_ids().items()
        if not records.is_final(records.read_record(run.folder / stage))
    ]
    return awaiting(config, run, unfinished)
