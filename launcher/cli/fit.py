"""The verb `fit` estimates a launch's memory, hours and dollars, and proposes the smallest settings that fit."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.cli.arguments import Parser
from launcher.cli.forecast_view import as_json, describe_forecast, total_as_json
from launcher.cli.hardware_ranking import Option, ranking_as_json, ranking_lines
from launcher.cli.launch import collection_of
from launcher.cli.output import echo, print_json, table
from launcher.config.catalogue import model_named
from launcher.config.validate import Draft
from launcher.plan import Job
from launcher.planning.forecasting.findings import Effort
from launcher.planning.forecasting.forecaster import Forecaster
from launcher.planning.planner import Planner
from launcher.settings.data_source import is_hub_name
from launcher.settings.kinds import Device
from launcher.stages.base import Stage
from launcher.stages.evaluation.memory import model_config_of
from launcher.stages.evaluation.stages import Evaluation
from launcher.stages.model_configs import ModelConfig
from launcher.stages.resources import HostFit
from launcher.stages.stored_weights import INDEX
from launcher.stages.training.fitting import Proposal
from launcher.stages.training.memory import search_for
from launcher.stages.training.stage import Training
from launcher.verbs import launching
from validations.errors import UsageError, refuse
from validations.forecast import Forecast
from validations.memory.verdict import Verdict, format_bytes
from validations.parallelism import Layout, counted

_HELP = "Show the memory, hours and dollars that a launch would need, and the smallest settings that fit."
_NAMES = {"optimizer": "optimiser", "further_models": "further models"}
_FETCH_SECONDS = 10

Sized = Training | Evaluation[Any]


def fit(arguments: Sequence[str]) -> int:
    options = Parser("fit", _HELP).with_config_folders().with_overrides("as for a launch").read(arguments)
    drafted = launching.draft([*options.overrides, "skip_checks=memory"], collection_of(options))
    planned, planner = _planned(drafted, fetches=True)
    stages = [stage for stage in planned if isinstance(stage, Training | Evaluation) or HostFit.of(stage)]
    if not stages:
        raise UsageError(
            "no stage of this run trains or evaluates with our own workloads, so there is nothing to estimate."
        )
    forecaster = Forecaster(planner.config, planner.findings, planner.stamps, Effort.FIT)
    jobs = forecaster.completed(planner.lone_jobs(planned), planned)
    by_name = {job.name: job for job in jobs}
    own = [(stage, by_name[stage.context.name]) for stage in stages]
    if options.json or planner.config.launch.json_output:
        reports = [_with_host(stage, job, forecaster) for stage, job in own]
        # An evaluation that fits does not hide the training's figures.
        first = [
            r for r, s in zip(reports, stages, strict=True) if isinstance(s, Training) or r["fits"] is False
        ]
        print_json({**max(first or reports, key=_fullness), "stages": reports, "total": total_as_json(jobs)})
    else:
        echo(
            "\n\n".join([*(_describe(stage, job, forecaster) for stage, job in own), describe_forecast(jobs)])
        )
    return 0


def _fullness(report: dict[str, Any]) -> tuple[bool, float]:
    on_device = (report.get("bytes_per_device") or 0) / (report.get("bytes_available") or 2**62)
    return report["fits"] is False, on_device


def stages_to_fit(drafted: Draft) -> tuple[list[Training], bool]:
    """Returns the stages that train, and whether `json=true` was set."""
    stages, planner = _planned(drafted, fetches=False)
    return [stage for stage in stages if isinstance(stage, Training)], planner.config.launch.json_output


def _planned(drafted: Draft, *, fetches: bool) -> tuple[list[Stage[Any]], Planner]:
    """Unless a cluster was chosen, the stages are planned for the recipe's own hardware."""
    checked = drafted.validate()
    config, faults = checked.config, list(checked.faults)
    planner = Planner(config, model_named, faults, prefers_defaults=not drafted.cluster_was_chosen)
    if fetches:
        for stage in replace(planner, faults=[]).stages():
            if isinstance(stage, Training | Evaluation):
                _fetch_what_is_missing(stage)
    stages = planner.stages()
    refuse(planner.faults)
    return stages, planner


def _fetch_what_is_missing(stage: Sized) -> None:
    def config() -> ModelConfig:
        # A copy has cached nothing.
        return replace(stage).model_config if isinstance(stage, Training) else model_config_of(stage)

    if config().fields is None:
        _fetch(stage, "config.json")
    if (found := config()).fields is not None and not (found.read_if_known() or found.stored):
        _fetch(stage, INDEX)


def _fetch(stage: Sized, file: str) -> None:
    """Downloads a file of the model to the hub's cache, where launches find it too. `fit` reports a missing one."""
    model = stage.settings.model
    if is_hub_name(model.hf_model_name_or_path or "") and not os.environ.get("HF_HUB_OFFLINE"):
        # The hub's library may be absent, and raises many types.
        with suppress(Exception):
            from huggingface_hub import hf_hub_download

            hf_hub_download(
                model.hf_model_name_or_path,
                file,
                revision=model.revision,
                token=model.hf_access_token.value if model.hf_access_token else None,
                etag_timeout=_FETCH_SECONDS,
            )


def _layout(stage: Sized) -> Layout:
    if isinstance(stage, Training):
        return stage.layout
    instance = stage.context.instance
    devices = (stage.settings.devices or instance.processes) if instance.device is Device.GPU else 1
    return Layout(1, devices, stage.fit.unit)


def _options(stage: Sized, job: Job, forecaster: Forecaster) -> list[Option]:
    search = search_for(stage) if isinstance(stage, Training) and stage.fit.capacity else None
    if search is None:
        return []
    lighter = search.lighter() if _verdict(stage) != "fits" else None
    proposals = filter(None, [search.here(fewest=True), *search.elsewhere(), lighter])
    return [Option.of(proposal, job, forecaster) for proposal in proposals]


def _rivals(stage: Sized, job: Job, forecaster: Forecaster, options: Sequence[Option]) -> list[Option]:
    """Returns what fits and trains by the stage's own method, with the stage as it was typed."""
    if not isinstance(stage, Training):
        return []
    method = stage.settings.model.peft.peft_type
    rivals = [one for one in options if one.proposal.stage.settings.model.peft.peft_type == method]
    if _verdict(stage) == "fits" and all(one.proposal.overrides for one in rivals):
        rivals.append(Option.of(Proposal(stage, (), stage.fit), job, forecaster))
    return rivals


def _verdict(stage: Stage[Any]) -> Verdict:
    """Returns the worse of the verdicts on the device and on the host."""
    host = HostFit.of(stage)
    on_host = host.verdict if host else "not checked"
    if not isinstance(stage, Training | Evaluation):
        return on_host
    return (
        on_host
        if on_host == "overflow" or (on_host, stage.fit.verdict) == ("near miss", "fits")
        else stage.fit.verdict
    )


def _with_host(stage: Stage[Any], job: Job, forecaster: Forecaster) -> dict[str, Any]:
    host = HostFit.of(stage)
    fits = host.least <= host.capacity if host and host.capacity else None
    if isinstance(stage, Training | Evaluation):
        options = _options(stage, job, forecaster)
        report = _report(stage, options) | ranking_as_json(_rivals(stage, job, forecaster, options))
    else:
        report = {"stage": stage.context.name, "instance_type": stage.context.instance.name, "fits": fits}
    return report | {
        "fits": False if fits is False else report["fits"],
        "verdict": _verdict(stage),
        "host_bytes": host and host.total,
        "host_bytes_least": host and host.least,
        "host_bytes_available": host and host.capacity,
        "host_breakdown": host and host.parts,
        "disk_bytes": host and host.need.disk,
        **as_json(job.forecast or Forecast()),
        "dollars_per_hour": job.dollars_per_hour,
    }


def _report(stage: Sized, options: Sequence[Option]) -> dict[str, Any]:
    found, estimate = stage.fit, stage.fit.estimate
    return {
        "stage": stage.context.name,
        "instance_type": stage.context.instance.name,
        "nodes": _layout(stage).nodes,
        "processes_per_node": _layout(stage).processes_per_node,
        "parameters": estimate and estimate.parameters,
        "trained_parameters": estimate and estimate.trained_parameters,
        "bytes_per_device": estimate and estimate.total,
        "bytes_available": found.capacity,
        "fits": found.fits,
        "rough": bool(estimate and found.caveat),
        "remark": found.caveat or None,
        "breakdown": estimate and estimate.parts,
        "model_state_bytes": estimate and estimate.model_states,
        "checkpoint_bytes": estimate and estimate.checkpoint_bytes,
        "global_batch_size": stage.global_batch if isinstance(stage, Training) else stage.settings.batch_size,
        "tokens_per_step": found.tokens_per_step,
        "picked": stage.picked if isinstance(stage, Training) else (),
        "suggestions": [
            {
                "instance_type": proposal.stage.context.instance.name,
                "nodes": proposal.stage.settings.trainer.num_nodes,
                "bytes_per_device": proposal.fit.estimate and proposal.fit.estimate.total,
                "global_batch_size": proposal.stage.global_batch,
                "overrides": proposal.overrides,
                **as_json(forecast),
            }
            for proposal, forecast in ((option.proposal, option.forecast) for option in options)
        ],
    }


def _host_lines(stage: Stage[Any]) -> list[str]:
    if (host := HostFit.of(stage)) is None:
        return []
    rows = [(name, f"{format_bytes(size):>12}") for name, size in {**host.parts, "total": host.total}.items()]
    present = f" of {format_bytes(host.capacity)}" if host.capacity else ""
    summary = f"A node needs at least {format_bytes(host.least)}{present}. Disk: up to {format_bytes(host.need.disk)}."
    return ["", table(("host memory", "a node".rjust(12)), rows), summary]


def _describe(stage: Stage[Any], job: Job, forecaster: Forecaster) -> str:
    if not isinstance(stage, Training | Evaluation):
        heading = f"{stage.context.name} on {stage.context.instance.name}: {_verdict(stage)}"
        return "\n".join([heading, *_host_lines(stage)])
    found = stage.fit
    where = f"{_layout(stage).total} of {stage.context.instance.name}"
    rough = " (rough)" if found.estimate and found.caveat else ""
    lines = [f"{stage.context.name} on {where}: {_verdict(stage)}{rough}", str(found)]
    if isinstance(stage, Training) and stage.sampling_nodes:
        lines.append(
            f"vLLM takes {counted(stage.sampling_nodes, 'further node')}, which the dollars include."
        )
    if isinstance(stage, Training) and stage.picked:
        lines.append(f"num_nodes=auto chose {' '.join(stage.picked)}")
    if found.estimate:
        parts = {**found.estimate.parts, "total": found.estimate.total}
        rows = [(_NAMES.get(name, name), f"{format_bytes(size):>12}") for name, size in parts.items() if size]
        lines += ["", table(("at the peak", f"a {found.unit}".rjust(12)), rows)]
    lines += _host_lines(stage)
    if options := _options(stage, job, forecaster):
        cells = [
            (
                p.hardware,
                p.fit.need,
                f"{p.stage.rows.tokens:,} tokens" if p.stage.rows else p.stage.global_batch,
                " ".join(p.overrides) or "(nothing)",
            )
            for p in (option.proposal for option in options)
        ]
        lines += [
            "",
            "The smallest settings that fit:",
            table(("hardware", "memory", "batch", "add"), cells),
            *ranking_lines(_rivals(stage, job, forecaster, options)),
        ]
    return "\n".join(lines)
