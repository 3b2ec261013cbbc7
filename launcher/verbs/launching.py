"""The way of a launch, up to the run folder: compose, validate, plan, render, write."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from launcher.agent import records
from launcher.config.catalogue import model_named
from launcher.config.compose import Collection
from launcher.config.overrides import Override
from launcher.config.saving import saved_command, saved_config
from launcher.config.screening import carry_signed_urls, leaks_in, overlaps
from launcher.config.validate import Draft
from launcher.plan import After, Plan
from launcher.planning import preflight
from launcher.planning.inspection import completed, snapshots_of, warnings_in
from launcher.planning.planner import Planner
from launcher.planning.repository import References, git_code
from launcher.planning.schema import Config
from launcher.rendering import to_json, to_yaml
from launcher.runs.edits import DIGESTS_FILE, digests
from launcher.runs.files import stage_files
from launcher.runs.names import random_suffix
from launcher.runs.run import RECORD_FILE, Run, RunRecord, find_runs
from launcher.runs.writing import write_run
from validations.errors import ConfigError, Fault, UsageError, refuse


@dataclass(frozen=True)
class Written:
    config: Config
    plan: Plan
    run: Run
    warnings: Sequence[str]

    @property
    def secrets(self) -> dict[str, str]:
        """The values that the config gave. They are in memory alone."""
        return {secret.variable: secret.value for secret in self.config.secrets()}


def draft(arguments: Sequence[str], collection: Collection) -> Draft:
    overrides = [Override.parse(argument) for argument in arguments]
    selections = [override for override in overrides if collection.selects_group(override)]
    return Draft(
        collection.compose(selections), [override for override in overrides if override not in selections]
    )


def plan_draft(
    drafted: Draft,
    suffix: str,
    references: References | None = None,
    run_id: str | None = None,
    renewed: Sequence[str] = (),
) -> tuple[Config, Plan]:
    """Raises one ConfigError with every fault that can be seen. A resume gives `run_id`, and the keys `renewed`."""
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


def write(drafted: Draft, command: Sequence[str], new_suffix: Callable[[], str] = random_suffix) -> Written:
    while True:
        config, plan = plan_draft(drafted, new_suffix())
        doubts = preflight.before_launch([(config, plan)])
        snapshots = snapshots_of(plan.jobs)
        plan = completed(config, plan, snapshots, doubts)
        try:
            run = write_run(plan, render(config, plan, command, datetime.now(UTC)), snapshots)
        except FileExistsError:
            continue
        return Written(config, plan, run, warnings_in(plan))


def render(config: Config, plan: Plan, command: Sequence[str], now: datetime) -> Mapping[str, str]:
    """Every file of the run but the code, by path within its folder. The plan is a `completed` one."""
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
