"""Gives each stage a fingerprint. Two stages that have the same one make the same result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from launcher.plan import Fingerprint, GitCode, Job, LocalCode, Plan
from launcher.runs.snapshot import Snapshot
from launcher.runs.stamps import digest, stamp_of
from launcher.settings import dotted
from launcher.stages.base import Stage

LENGTH_KEYS = ("trainer.max_steps", "trainer.max_epochs", "ppo.episodes")

_WITHOUT_EFFECT = (
    *("run.name", "run.time_limit", "run.instance_type", "run.default_instance_type", "run.runs_on"),
    *("run.reusable", "needs", "trainer.log_every_n_steps", "trainer.process_group_timeout"),
    *("trainer.profile", "trainer.compile", "trainer.chunked_loss"),
    *("trainer.on_out_of_memory", "trainer.on_divergence", "trainer.leap_threshold"),
    *("model.hf_access_token", "model.gated_models", "hf_access_token", "exp_manager.exp_dir"),
    *(f"exp_manager.create_{name}_logger" for name in ("tensorboard", "mlflow", "wandb")),
)

Stamps = dict[str, str | None]
"""Caches `stamp_of` by path, for the points of a sweep."""


def with_fingerprints(
    plan: Plan, stages: Sequence[Stage[Any]], known: Mapping[str, Fingerprint], stamps: Stamps
) -> Plan:
    """`known` has the fingerprints of the stages that exist already: another run's, or those that a resume keeps."""
    found, by_name = dict(known), {stage.context.name: stage for stage in stages}
    for job in plan.jobs:
        if job.name not in found:
            found[job.name] = _fingerprint(plan, job, by_name[job.name], found, stamps)
    return replace(plan, jobs=tuple(replace(job, fingerprint=found[job.name]) for job in plan.jobs))


def _fingerprint(
    plan: Plan, job: Job, stage: Stage[Any], earlier: Mapping[str, Fingerprint], stamps: Stamps
) -> Fingerprint:
    paths = sorted({job.on_host(path) for own in job.reads.values() for path in own})
    for path in paths:
        if path not in stamps:
            stamps[path] = stamp_of(path)
    files, allowed, module = (
        {path: stamps[path] for path in paths},
        stage.settings.run.reusable,
        type(stage).__module__,
    )
    is_ours = module.startswith("launcher.") and not module.startswith("launcher.stages.external")
    makers = makers_of(job, stage)
    if allowed is False or not (allowed or is_ours):
        why = "run.reusable is false" if allowed is False else "it is a script or a plug-in"
        return Fingerprint(files=files, why_none=why)
    if not allowed and (unseen := [path for path in paths if files[path] is None]):
        return Fingerprint(files=files, why_none=f"this machine cannot tell whether {unseen[0]} has changed")
    if lacking := [name for name in makers if not earlier[name].value]:
        return Fingerprint(files=files, why_none=f"{lacking[0]} is never reused")
    settings = _without(job.config, _WITHOUT_EFFECT)
    inputs = [[taken.name, taken.folder, earlier[taken.stage].value] for taken in job.inputs]
    rest = [
        type(stage).__name__,
        stage.version,
        files,
        inputs,
        sorted(earlier[name].value or "" for name in makers),
    ]
    rest.append(_code(job))
    rest += sorted(plan.requirements)
    if not is_ours:
        rest += [module, job.command, job.env, job.container, plan.pre_script, plan.post_script]
    apart_from_length = digest(_without(settings, LENGTH_KEYS), rest)
    value = digest(apart_from_length, [dotted.get(settings, key) for key in LENGTH_KEYS])
    is_exact = all(earlier[name].is_exact for name in makers)
    return Fingerprint(value, apart_from_length, is_exact, files, tuple(makers))


def makers_of(job: Job, stage: Stage[Any]) -> list[str]:
    """Returns the stages whose work goes into this one's result."""
    read = (name for name in stage.reads_results_of() if name in job.depends_on)
    return list(
        dict.fromkeys([*(taken.stage for taken in job.inputs), *job.requires, *stage.settings.needs, *read])
    )


def _code(job: Job) -> object:
    if isinstance(job.code, LocalCode):
        files = [job.code.folder / path for path in Snapshot.of(job.code).sizes]
        return [(str(file), (found := file.stat()).st_size, found.st_mtime_ns) for file in files]
    return [job.code.url, job.code.commit] if isinstance(job.code, GitCode) else None


def _without(tree: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    rest = dict(tree)
    for name, dot, inner in (key.partition(".") for key in keys):
        if not dot:
            rest.pop(name, None)
        elif isinstance(rest.get(name), dict):
            rest[name] = _without(rest[name], [inner])
    return rest
