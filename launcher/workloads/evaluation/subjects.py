"""Finds the models that an evaluation measures, and puts them on their devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from launcher.agent.records import warn
from launcher.settings.model_source import ModelSource
from launcher.workloads import history, models, transformers_internals
from launcher.workloads.models import Loaded, model_files
from launcher.workloads.models.structure import unwrap_peft
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.tokens.prompting import speak_alike
from launcher.workloads.training import input_model
from validations.memory.evaluation import MOST_WIDENED_PARAMETERS, SHARE_FOR_WEIGHTS


@dataclass(frozen=True)
class EvaluatedModel:
    name: str
    load: Callable[[], Loaded]


def evaluated(run: StageRun[Any]) -> EvaluatedModel:
    return _stored(run, input_model.location(run), run.settings.model, input_model.given_base(run))


def base(run: StageRun[Any], measured: Loaded) -> EvaluatedModel | None:
    """Finds the model that `measured` was trained from. The result holds on to none of `measured`'s weights."""
    source, settings = input_model.location(run), run.settings.model
    trainer = next((stage for stage in history.lineage(source) if stage.trains), None)
    adapter, saved = model_files.find_adapter(source, settings.revision), measured.provenance
    on_hub = saved.base if saved and saved.base and saved.base.commit else None
    own_base = adapter and adapter.folder / model_files.OWN_BASE
    start = (
        (own_base and own_base.is_dir() and own_base)
        or input_model.given_base(run)
        or (adapter and adapter.base_model)
        or (on_hub and on_hub.name)
        or (trainer and trainer.model_taken())
    )
    was_new = (saved and saved.pretrained) or (trainer and trainer.pretrains)
    if run.settings.compare_with_base == "untrained" or (not start and was_new):
        config, tokenizer, dtype = measured.model.config, measured.tokenizer, measured.model.dtype
        return EvaluatedModel(
            "untrained", lambda: placed(_untrained(config, tokenizer, dtype, settings), run.settings.devices)
        )
    if start:
        revision = trainer.setting("model.revision") if trainer and start == trainer.model_taken() else None
        revision = on_hub.commit if on_hub and start == on_hub.name else revision
        reading = settings.model_copy(update={"revision": revision})
        if models.is_classifier(measured.model.config) and not _has_the_same_head(
            str(start), reading, measured
        ):
            print(f"{start} has no head for these labels, so there is no comparison")
            return None
        return _stored(run, str(start), reading, None, measured.tokenizer, measured.model.dtype)
    warn(
        f"nothing here says what {source} was trained from, so there is no comparison. "
        "Set model.base_model_name_or_path, or compare_with_base=untrained."
    )
    return None


def _has_the_same_head(source: str, settings: ModelSource, measured: Loaded) -> bool:
    if model_files.find_adapter(source, settings.revision):
        return False
    config = models.load_config(
        source, trust_remote_code=settings.trust_remote_code, revision=settings.revision
    )
    return models.is_classifier(config) and config.id2label == measured.model.config.id2label


def context_width(model: Any, asked: int | None, usual: int) -> int:
    """Returns `asked`, or else `usual` as far as the model allows. A learned prompt takes positions too."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not limit:
        return asked or usual
    limit -= getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0
    if asked and asked > limit:
        raise WorkloadError(f"max_context_width is {asked}, but the model takes {limit} tokens. Lower it.")
    return asked or min(usual, int(limit))


def plan_devices(model: Any, free_bytes: list[int]) -> dict[str, Any]:
    """Returns a device map: the first GPU if all layers fit there, else all GPUs and then the CPU."""
    from accelerate import infer_auto_device_map
    from accelerate.utils import get_balanced_memory, get_max_memory

    room: dict[int | str, int] = {gpu: int(free * SHARE_FOR_WEIGHTS) for gpu, free in enumerate(free_bytes)}
    size = model.get_memory_footprint()
    if size <= room[0]:
        return {"": 0}
    whole = transformers_internals.unsplittable_modules(model)
    room = get_balanced_memory(model, {**room, "cpu": get_max_memory()["cpu"]}, whole)
    return dict(infer_auto_device_map(model, room, no_split_module_classes=whole))


def _stored(
    run: StageRun[Any],
    source: str,
    settings: ModelSource,
    base_model: str | None,
    speaks_as: Any = None,
    dtype: torch.dtype | None = None,
) -> EvaluatedModel:
    """A base model gets the `dtype` of the one that it is compared with, or rounding would count as a gain."""

    def load() -> Loaded:
        loaded = input_model.load(source, input_model.pinned_settings(run, source, settings), base_model)
        if speaks_as is not None:
            speak_alike(loaded.tokenizer, speaks_as)
        if dtype and loaded.model.dtype != dtype:
            models.set_dtype(loaded.model, str(dtype).removeprefix("torch."))
        elif not dtype and settings.dtype == "auto":
            widen_on_a_cpu(loaded.model)
        return placed(loaded, run.settings.devices)

    return EvaluatedModel(source, load)


def widen_on_a_cpu(model: Any) -> None:
    """Casts a model that has the room to float32. Training computes so on a CPU, where 16 bits are slow too."""
    if not torch.cuda.is_available() and model.num_parameters() < MOST_WIDENED_PARAMETERS:
        models.set_dtype(model, "float32")


def _untrained(config: Any, tokenizer: Any, dtype: torch.dtype, settings: ModelSource) -> Loaded:
    torch.manual_seed(0)
    kind = models.Kind.of(config)
    model = models.auto_class_of(config).from_config(
        config, dtype=dtype, trust_remote_code=settings.trust_remote_code
    )
    return Loaded(model.eval(), tokenizer, kind)


def placed(loaded: Loaded, devices: int | None = None) -> Loaded:
    """Moves the model to the GPUs, if there are any."""
    model = loaded.model
    # transformers puts a quantised model on a GPU itself, and it cannot be moved.
    if not torch.cuda.is_available() or model.device.type != "cpu":
        return loaded
    free = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())[:devices]]
    inner = unwrap_peft(model)
    layers = plan_devices(inner, free)
    if set(layers.values()) == {0}:
        model.to("cuda:0")
        return loaded
    from accelerate import dispatch_model

    if "cpu" in layers.values():
        warn("the model is larger than the GPUs, so part of it stays on the CPU")
    dispatch_model(inner, layers, skip_keys=transformers_internals.unmoved_inputs(inner))
    if hasattr(model, "prompt_encoder"):
        model.prompt_encoder.to(inner.device)
    return loaded
