"""The verb `launch`, up to the run folder: compose, validate, plan, render, write."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Generic

from launcher.agent import records
from launcher.config.catalogue import model_named
from launcher.config.compose import Collection, Composed
from launcher.config.overrides import Override
from launcher.config.saving import saved_command, saved_config
from launcher.config.screening import carry_signed_urls, leaks_in, overlaps
from launcher.config.validate import Draft
from launcher.plan import After, Plan
from launcher.planning import preflight
from launcher.planning.inspection import completed, snapshots_of, warnings_in
from launcher.planning.planner import Planner
from launcher.planning.repository import References, git_code
from launcher.planning.schema import Config, LaunchSettings
from launcher.rendering import to_json, to_yaml
from launcher.runs.edits import DIGESTS_FILE, digests
from launcher.runs.files import stage_files
from launcher.runs.names import random_suffix
from launcher.runs.run import RECORD_FILE, Run, RunRecord, find_runs
from launcher.runs.snapshot import Snapshot
from launcher.runs.sweep import RunOrSweep
from launcher.runs.writing import write_run
from validations.errors import ConfigError, Fault, UsageError, refuse
from validations.secrets import Secret


@dataclass(frozen=True)
class Written(Generic[RunOrSweep]):
    """A run or a sweep that lies in its folder, ready to be submitted."""

    target: RunOrSweep
    plans: Sequence[Plan]
    """There is one for each of `target.runs`."""
    settings: LaunchSettings
    given_secrets: Sequence[Secret]
    """The config gave these. They are in memory only."""

    @property
    def secrets(self) -> dict[str, str]:
        return {secret.variable: secret.value for secret in self.given_secrets}

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for plan in self.plans for warning in warnings_in(plan)))


class Drafter:
    """Applies overrides to a collection of configs. Hydra composes only once for each choice of groups."""

    def __init__(self, collection: Collection) -> None:
        self._selects = cache(collection.selects_group)
        self._compose: Callable[[tuple[Override, ...]], Composed] = cache(collection.compose)

    def draft(self, overrides: Sequence[Override]) -> Draft:
        composed = self._compose(tuple(filter(self._selects, overrides)))
        return Draft(composed, [override for override in overrides if not self._selects(override)])


def draft(arguments: Sequence[str], collection: Collection) -> Draft:
    return Drafter(collection).draft([Override.parse(argument) for argument in arguments])


def plan_draft(
    drafted: Draft,
    suffix: str,
    references: References | None = None,
    run_id: str | None = None,
    renewed: Sequence[str] = (),
) -> tuple[Config, Plan]:
    """Validates and plans, or raises one ConfigError with every fault that can be seen.

    A resume gives the `run_id`, and as `renewed` the keys that were typed anew.
    """
    drafted.resolve()
    faults = carry_signed_urls(drafted.tree, renewed if run_id else None)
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
    planner = Planner(config, model_named, faults, git_code(config, faults, references or References()))
    if not checked.complete:
        planner.stages()
        raise ConfigError(planner.faults)
    return config, planner.plan(suffix, after, run_id)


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
        self.runs.append(write_run(plan, render(config, plan, command, self.now), snapshots, runtime_from))
        self.plans.append(plan)


def write(
    drafted: Draft, command: Sequence[str], new_suffix: Callable[[], str] = random_suffix
) -> Written[Run]:
    """Checks and writes a single run, under another suffix if its folder is taken."""
    while True:
        config, plan = plan_draft(drafted, new_suffix())
        warnings = preflight.before_launch([(config, plan)])
        with suppress(FileExistsError):
            writer = RunWriter()
            writer.write(config, plan, command, warnings)
            return Written(writer.runs[0], writer.plans, config.launch, config.secrets())


def render(config: Config, plan: Plan, command: Sequence[str], now: datetime) -> Mapping[str, str]:
    """Returns the text of every file of the run but the code, by its path. The plan must be `completed`."""
    record = RunRecord.of(plan, config.cluster_name, config.cluster.settings, now.isoformat())
    files = {
        **stage_files(plan),
        **config.cluster.render(plan),
        **preflight.saved(preflight.checks_of(config, plan)),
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
    return After(tuple(unfinished), run.folder, run.record.cluster)
