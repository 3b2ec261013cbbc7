"""Works out which model an evaluation will load, in which precision, and the memory that it needs."""

from collections.abc import Iterator
from typing import Any

from launcher.settings.evaluation import LossSettings
from launcher.settings.kinds import Device
from launcher.stages.base import Stage
from launcher.stages.evaluation.trained_data import trainers_of
from launcher.stages.model_configs import ModelConfig, config_of
from launcher.stages.training.sized import SizedStage
from validations.memory import host
from validations.memory.evaluation import (
    MOST_WIDENED_PARAMETERS,
    USUAL_WIDTH,
    Measure,
    Scoring,
    estimate_scoring,
)
from validations.memory.model_types import UnknownArchitectureError
from validations.memory.verdict import Fit


def model_config_of(stage: Stage[Any]) -> ModelConfig:
    model = stage.settings.model
    if model.hf_model_name_or_path:
        return config_of(model.hf_model_name_or_path, model.revision, stage.context)
    if (trainers := trainers_of(stage)) and isinstance(trainers[0].stage, SizedStage):
        return trainers[0].stage.model_config
    return ModelConfig(None, "the model's config is known only once an earlier stage has run")


def fit_of(stage: Stage[Any], measure: Measure) -> Fit:
    settings, instance, config = stage.settings, stage.context.instance, model_config_of(stage)
    on_gpu = instance.device is Device.GPU
    unit, mib = ("GPU", instance.device_memory_mib) if on_gpu else ("process", instance.memory_mib)
    trained_at = settings.data.training_width if isinstance(settings, LossSettings) else None
    width = settings.max_context_width or trained_at or USUAL_WIDTH
    try:
        model = config.read()
    except UnknownArchitectureError as why:
        return Fit(None, None, unit, settings.batch_size * width, str(why))
    capacity = mib and mib * 2**20
    scoring = Scoring(
        model,
        measure,
        settings.batch_size,
        min(width, model.positions or width),
        _precision(stage, config),
        gpus=(settings.devices or instance.processes) if on_gpu else 0,
        gpu_bytes=capacity if on_gpu else None,
    )
    caveats = [model.rough] if model.rough else []
    caveats += ["it takes each example for as long as the window"] if measure != "loss" else []
    caveats += ["part of the model stays on the CPU, which is slow"] if scoring.is_partly_on_the_cpu else []
    return Fit(estimate_scoring(scoring), capacity, unit, scoring.tokens, ", and ".join(caveats))


def host_need(stage: Stage[Any], fit: Fit) -> host.HostNeed | None:
    config, on_gpu = model_config_of(stage), stage.context.instance.device is Device.GPU
    if fit.estimate is None or (model := config.read_if_known()) is None:
        return None
    return host.of_evaluation(model, _precision(stage, config), fit.estimate, on_gpu=on_gpu)


def _precision(stage: Stage[Any], config: ModelConfig) -> int:
    """Returns the bytes of a weight."""
    may_widen = stage.context.instance.device is not Device.GPU and stage.settings.model.dtype == "auto"
    is_widened = may_widen and config.read().parameters < MOST_WIDENED_PARAMETERS
    return 4 if is_widened or _dtype(stage, config) == "float32" else 2


def _dtype(stage: Stage[Any], config: ModelConfig) -> str:
    """Full tuning writes float32, except under DeepSpeed. An adapter has the type of its base."""
    if stage.settings.model.dtype != "auto":
        return str(stage.settings.model.dtype)
    trained = (trainer.stage.settings.model for trainer in trainers_of(stage))
    for position, model in enumerate(trained):
        # An adapter that a later stage trains on is merged in float32.
        if position or not model.peft.peft_type:
            return "bfloat16" if model.uses_deepspeed and not model.peft.peft_type else "float32"
    fields = config.fields or {}
    return str(fields.get("dtype") or fields.get("torch_dtype") or "bfloat16")


def warnings(stage: Stage[Any], fit: Fit) -> Iterator[str]:
    if fit.verdict in ("near miss", "overflow") and not fit.caveat:
        key = stage.context.key
        yield (
            f"{stage.context.name} may run out of memory: it needs about {fit.need}. "
            f"Lower {key}.batch_size or {key}.max_context_width."
        )
