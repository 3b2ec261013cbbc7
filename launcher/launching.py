"""The way of a launch, up to the run folder: compose, validate, plan, render, write."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from launcher import preflight
from launcher.agent import records
from launcher.config.compose import Collection
from launcher.config.overrides import Override
from launcher.config.saving import saved_command, saved_config
from launcher.config.schema import Config
from launcher.config.validate import Draft
from launcher.plan import After, LocalCode, Plan
from launcher.planner import Planner
from launcher.rendering import to_json, to_yaml
from launcher.repository import References, git_code
from launcher.runs.files import stage_files
from launcher.runs.names import random_suffix
from launcher.runs.run import RECORD_FILE, Run, RunRecord, find_runs
from launcher.runs.snapshot import Snapshot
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
    drafted: Draft, suffix: str, references: References | None = None, run_id: str | None = None
) -> tuple[Config, Plan]:
    """Raises one ConfigError with every fault that can be seen."""
    checked = drafted.validate()
    config, faults = checked.config, list(checked.faults)
    faults += _conflicting_secrets(config)
    after = _after(config, faults)
    planner = Planner(config, faults, git_code(config, faults, references or References()))
    if not checked.complete:
        planner.stages()
        raise ConfigError(planner.faults)
    return config, planner.plan(suffix, after, run_id)


def write(drafted: Draft, command: Sequence[str], new_suffix: Callable[[], str] = random_suffix) -> Written:
    while True:
        config, plan = plan_draft(drafted, new_suffix())
        doubts = preflight.before_launch([(config, plan)])
        snapshots = {job.name: Snapshot.of(job.code) for job in plan.jobs if isinstance(job.code, LocalCode)}
        files = render(config, plan, command, datetime.now(UTC), snapshots, doubts)
        try:
            run = write_run(plan.run_dir, files, snapshots)
        except FileExistsError:
            continue
        return Written(config, plan, run, [*warnings_of(config, plan, snapshots), *doubts])


def warnings_of(config: Config, plan: Plan, snapshots: Mapping[str, Snapshot]) -> list[str]:
    by_stage = _warnings_by_stage(config, plan, snapshots, ())
    return list(dict.fromkeys(warning for warnings in by_stage.values() for warning in warnings))


def _warnings_by_stage(
    config: Config, plan: Plan, snapshots: Mapping[str, Snapshot], further: Sequence[str]
) -> dict[str, list[str]]:
    """A warning that starts with a stage's key is that stage's. Those of the whole run go to its first stage."""
    found = {job.name: list(job.warnings) for job in plan.to_run}
    by_key = {stage.key: found[stage.name] for stage in config.stages if stage.name in found}
    for warning in (*config.warnings, *config.cluster.warnings(plan), *further):
        by_key.get(warning.partition(".")[0], found[plan.to_run[0].name]).append(warning)
    for stage, snapshot in snapshots.items():
        found[stage] += filter(None, [snapshot.warning])
    return {stage: [" ".join(warning.split()) for warning in warnings] for stage, warnings in found.items()}


def _with_warnings(plan: Plan, by_stage: Mapping[str, Sequence[str]]) -> Plan:
    """As one of a job's own files, `warnings.txt` reaches every cluster, where the job adds to it."""
    jobs = []
    for job in plan.jobs:
        warnings = tuple(dict.fromkeys(by_stage.get(job.name, ())))
        lines = [*warnings, *(_earlier_job_warnings(plan, job.name) if plan.round else ())]
        file = {records.WARNINGS_FILE: "".join(f"{line}\n" for line in lines)} if lines or plan.round else {}
        jobs.append(replace(job, warnings=warnings, files={**job.files, **file}))
    return replace(plan, jobs=tuple(jobs))


def _earlier_job_warnings(plan: Plan, stage: str) -> list[str]:
    """A resume renews the launch's warnings, and keeps those of the work that it goes on from."""
    outdated = Run.open(plan.run_dir).stage(stage).warnings
    return [line for line in records.remarks(plan.run_dir / stage)["warnings"] if line not in outdated]


def render(
    config: Config,
    plan: Plan,
    command: Sequence[str],
    now: datetime,
    snapshots: Mapping[str, Snapshot] | None = None,
    warnings: Sequence[str] = (),
) -> Mapping[str, str]:
    """Every file of the run but the code, by path within its folder. `warnings` add to those of the plan."""
    plan = _with_warnings(plan, _warnings_by_stage(config, plan, snapshots or {}, warnings))
    record = RunRecord.of(plan, config.cluster_name, config.cluster.settings, now.isoformat())
    files = {
        **stage_files(plan),
        **config.cluster.render(plan),
        **preflight.saved(preflight.checks_of(config, plan)),
        "config.yaml": to_yaml(saved_config(config)),
        "launcher_cmd.log": saved_command(command, config.secrets()) + "\n",
        RECORD_FILE: to_json(record.saved()),
    }
    refuse(
        Fault(
            secret.variable,
            f"is a secret, but another key holds its value too, so it would be written to {name}",
            f"Let the job read ${secret.variable} from its environment instead",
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
