"""Completes a plan with what is on the disk: the code, the warnings, and who may read the sources."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace

from launcher.agent import records
from launcher.agent.privacy import EVERYONE, SOURCES_FILE, Readers, Sources
from launcher.plan import Job, LocalCode, Plan
from launcher.planning.schema import Config
from launcher.rendering import to_json
from launcher.runs.run import Run
from launcher.runs.snapshot import Snapshot
from launcher.runs.sources import describe, find_sources
from validations import signed_urls
from validations.secret_forms import redact


def snapshots_of(
    jobs: Iterable[Job], take: Callable[[LocalCode], Snapshot] = Snapshot.of
) -> dict[str, Snapshot]:
    return {
        job.name: take(job.code).with_files_named(word for word in job.command if isinstance(word, str))
        for job in jobs
        if isinstance(job.code, LocalCode)
    }


def completed(
    config: Config,
    plan: Plan,
    snapshots: Mapping[str, Snapshot],
    preflight_warnings: Sequence[str] = (),
    shared_run: Plan | None = None,
) -> Plan:
    """Returns the plan with the warnings and the sources added to each stage that is to run.

    Both go among the job's own files, which reach every cluster. `shared_run` holds a sweep's shared stages.
    """
    warnings = _warnings_by_stage(config, plan, snapshots, preflight_warnings)
    shares_files = config.cluster.shares_files
    if config.launch.permissions == "sources":
        found = find_sources(plan, snapshots, shares_files, _by_credentials(config), shared_run)
    else:
        found = Sources([], [], EVERYONE, EVERYONE, EVERYONE, shares_files)
    # A resume writes both files even when they are empty, to replace the old ones.
    files = {SOURCES_FILE: to_json(asdict(found))} if found.matters or plan.round else {}
    notes = [] if found.here.everyone else [describe(found.here)]
    jobs = {job.name: job for job in plan.jobs}
    for job in plan.to_run or plan.jobs:
        lines = [*warnings[job.name], *(_earlier_job_warnings(plan, job.name) if plan.round else ())]
        text = "".join(f"{line}\n" for line in lines)
        logged = {records.WARNINGS_FILE: text} if lines or plan.round else {}
        notes += snapshots[job.name].notes if job.name in snapshots else ()
        jobs[job.name] = replace(
            job,
            warnings=warnings[job.name],
            notes=(*job.notes, *notes),
            files={**job.files, **files, **logged},
        )
        notes = []
    return replace(plan, jobs=tuple(jobs.values()))


def _by_credentials(config: Config) -> Readers:
    """Returns who may read the run, given that code or data behind a credential is private wherever it lies."""
    if config.stored_secrets:
        return Readers(because="a secret in its config")
    if config.launch.git.token:
        return Readers(because="a repository that takes a token")
    if any(name.startswith(signed_urls.VARIABLE_PREFIX) for name in config.launch.env_vars):
        return Readers(because="data at a signed URL")
    return EVERYONE


def warnings_in(plan: Plan) -> list[str]:
    return list(dict.fromkeys(warning for job in plan.to_run or plan.jobs for warning in job.warnings))


def _warnings_by_stage(
    config: Config, plan: Plan, snapshots: Mapping[str, Snapshot], preflight_warnings: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """Gives each warning to the stage whose key it starts with. Those of the whole run go to its first stage."""
    jobs = plan.to_run or plan.jobs
    found = {job.name: list(job.warnings) for job in jobs}
    by_key = {stage.key: found[stage.name] for stage in config.stages if stage.name in found}
    for warning in (
        *config.warnings,
        *config.stored_secrets,
        *config.cluster.warnings(plan),
        *preflight_warnings,
    ):
        by_key.get(warning.partition(".")[0], found[jobs[0].name]).append(warning)
    for stage, snapshot in snapshots.items():
        found.get(stage, []).extend(snapshot.warnings)
    return {
        stage: tuple(dict.fromkeys(redact(" ".join(warning.split())) for warning in warnings))
        for stage, warnings in found.items()
    }


def _earlier_job_warnings(plan: Plan, stage: str) -> list[str]:
    """Returns the warnings that the stage's job has logged. A resume keeps these, and renews the launch's."""
    outdated = Run.open(plan.run_dir).stage(stage).warnings
    return [line for line in records.remarks(plan.run_dir / stage)["warnings"] if line not in outdated]
