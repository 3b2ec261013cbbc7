"""Attaches the adapter that `model.peft` describes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from launcher.agent.files import read_json
from launcher.settings.training import ALL_LINEAR, LOW_RANK_METHODS, PEFT_CONFIGS, PeftSettings
from launcher.workloads.models import Kind, bottleneck, untuned
from launcher.workloads.models.model_files import PEFT_CONFIG_FILE
from launcher.workloads.models.structure import tower_names, towers, unwrap_peft
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.managed_trainer import require_arguments
from launcher.workloads.training.strategies import Strategy
from validations.errors import suggest

_TASKS = {Kind.CAUSAL: "CAUSAL_LM", Kind.SEQ2SEQ: "SEQ_2_SEQ_LM", Kind.MASKED: None}

# IA3 scales keys, values and the inner activations of feed-forward layers.
_KEYS_AND_VALUES = r"[kv]_proj|[kv]_lin|k|v|c_attn|qkv_proj|query_key_value|(self|attention)\.(key|value)"
_FEED_FORWARD_ENDS = r"down_proj|mlp\.c_proj|fc2|lin2|dense_4h_to_h|wo|\d\.output\.dense|feed_forward\.value"


def quantisation(strategy: Strategy) -> dict[str, Any]:
    """Returns the options of `from_pretrained` that quantise QLoRA's base model."""
    settings, dtype = strategy.settings.peft, strategy.compute_dtype
    if settings.peft_type not in ("qlora_4bit", "qlora_8bit"):
        return {}
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=settings.peft_type == "qlora_4bit",
        load_in_8bit=settings.peft_type == "qlora_8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        # FSDP casts what it gathers to the type of the arithmetic, which must leave the packed bits as they are.
        bnb_4bit_quant_storage=dtype if strategy.shards_weights else torch.uint8,
    )
    return {"quantization_config": config, "device_map": {"": strategy.world.device}, "dtype": dtype}


def attach(
    model: Any,
    settings: PeftSettings,
    base: str,
    tokenizer: str,
    task: str | None = None,
    revision: str | None = None,
    rows: Sequence[int] = (),
    checkpoint: Path | None = None,
) -> Any:
    """Attaches the adapter. `base` and `tokenizer` name their sources; `task` is PEFT's, if not language modelling.

    The embeddings of the tokens in `rows` are trained with it. With or without an adapter, towers are frozen.
    An adapter that goes on from a `checkpoint` keeps any layers that it has there in towers.
    """
    untuned.freeze(model)
    if settings.peft_type is None:
        return model
    _require_targets(model, settings)
    _keep_differentiable(model)
    if settings.peft_type == "bottleneck":
        saved = read_json(checkpoint / bottleneck.CONFIG_FILE) if checkpoint else {}
        spares = not saved or saved.get("spares_towers", False)
        config = bottleneck.BottleneckConfig(
            base, settings.rank, settings.dropout, settings.target_modules, revision, spares
        )
        return bottleneck.attach(model, config)
    import peft

    kind, fields = getattr(peft, PEFT_CONFIGS[settings.peft_type]), _fields(model, settings, tokenizer)
    if rows and (layers := _embeddings(model, settings)):
        fields["trainable_token_indices"] = {layer: list(rows) for layer in layers}
    if task == "SEQ_CLS":
        fields["modules_to_save"] = _head(model)
    require_arguments("model.peft.args", settings.args, kind)
    arguments = {"task_type": task or _TASKS[Kind.of(model.config)], **fields, **settings.args}
    saved = read_json(checkpoint / PEFT_CONFIG_FILE) if checkpoint else {}
    spares = not saved or isinstance(saved.get("exclude_modules"), str)
    if spares and "target_modules" in fields and (excluded := _excluded(model, arguments)):
        arguments["exclude_modules"] = excluded
    try:
        adapted = peft.get_peft_model(model, kind(**arguments), revision=revision)
    except ValueError as error:
        raise WorkloadError(f"model.peft does not fit {type(model).__name__}: {error}") from error
    frozen = tower_names(adapted) if spares else set()
    for name, weight in unwrap_peft(adapted).named_parameters():
        if weight.requires_grad and name in frozen:
            raise WorkloadError(
                f"model.peft.args would train {name}, which text does not reach. Leave it out."
            )
    return adapted


def _excluded(model: Any, arguments: dict[str, Any]) -> str | None:
    """Returns the pattern of the layers that get no adapter: towers, and those that `all-linear` cannot mean."""
    patterns = [rf"{re.escape(name)}(\..*)?" for name in towers(model)]
    if arguments["target_modules"] == ALL_LINEAR:
        patterns += dict.fromkeys(re.sub(r"\d+", r"\\d+", re.escape(name)) for name in _not_adaptable(model))
    if not patterns:
        return None
    own = arguments.get("exclude_modules") or ()
    patterns += [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in own]
    return "|".join(patterns)


def _not_adaptable(model: Any) -> Iterator[str]:
    """Names routers, indexers, which get no gradient, and Mamba's last layer, whose bare weight a kernel reads."""
    for name, module in model.named_modules():
        kind = type(module).__name__
        if isinstance(module, torch.nn.Linear) and kind.endswith("Router"):
            yield name
        elif kind.endswith("Indexer"):
            yield from (f"{name}.{own}" for own, _ in module.named_children())
        elif "Mamba" in kind and hasattr(module, "out_proj"):
            yield f"{name}.out_proj"


def trained_rows(checkpoint: Path) -> list[int]:
    saved = read_json(checkpoint / PEFT_CONFIG_FILE).get("trainable_token_indices")
    return list(next(iter(saved.values()))) if isinstance(saved, dict) else []


def _embeddings(model: Any, settings: PeftSettings) -> list[str]:
    """Names the input embeddings, and the head unless it is tied to them. One that is adapted whole is left out."""
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [first] if last is None or last.weight is first.weight else [first, last]
    whole = (*settings.target_modules, *(settings.args.get("modules_to_save") or ()))
    names = [name for name, module in model.named_modules() if any(module is layer for layer in layers)]
    return [name for name in names if not name.endswith(whole)]


def _head(model: Any) -> list[str]:
    """Names the layers of a classifier that its base model may lack."""
    own = [
        name
        for name, child in model.named_children()
        if child is not model.base_model and any(True for _ in child.parameters())
    ]
    return [*own, "pooler"] if getattr(model.base_model, "pooler", None) is not None else own


def _keep_differentiable(model: Any) -> None:
    """Stops bitsandbytes from repacking 4-bit weights at their first use in eval mode, on a CPU with AVX-512.

    The kernel for repacked weights has no gradient, so the rest of the run would learn through none of them.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _require_targets(model: Any, settings: PeftSettings) -> None:
    """Fails on a target that names no layer. PEFT itself is content if one of the names matches."""
    frozen = tuple(f"{name}." for name in towers(model))
    modules = {name: module for name, module in model.named_modules() if not f"{name}.".startswith(frozen)}
    layers = [f".{name}" for name in modules]
    for target in settings.target_modules:
        if target != ALL_LINEAR and not any(name.endswith(f".{target}") for name in layers):
            known = {name.rpartition(".")[2] for name, own in modules.items() if hasattr(own, "weight")}
            raise WorkloadError(
                f"model.peft.target_modules: {type(model).__name__} has no layer named {target}"
                + (" in its language model. " if frozen else ". ")
                + suggest(target, known)
            )


def _fields(model: Any, settings: PeftSettings, tokenizer: str) -> dict[str, Any]:
    method, targets = settings.peft_type, list(settings.target_modules)
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    if method in LOW_RANK_METHODS:
        return {
            "r": settings.rank,
            "lora_alpha": settings.alpha or 2 * settings.rank,
            "lora_dropout": settings.dropout,
            "target_modules": ALL_LINEAR if targets in ([], [ALL_LINEAR]) else targets,
            "use_dora": method == "dora",
            "fan_in_fan_out": transposed,
        }
    if method == "ia3":
        chosen = "|".join(map(re.escape, targets)) or f"{_KEYS_AND_VALUES}|{_FEED_FORWARD_ENDS}"
        return {
            "target_modules": rf".*\.\d*({chosen})",
            "feedforward_modules": rf".*\.\d*({_FEED_FORWARD_ENDS})",
            "fan_in_fan_out": transposed,
        }
    if Kind.of(model.config) is Kind.MASKED:
        raise WorkloadError(
            f"{method} needs a causal or sequence-to-sequence model. Use lora, ia3 or bottleneck."
        )
    if getattr(model.config.get_text_config(), "hidden_size_per_layer_input", 0):
        raise WorkloadError(
            f"{method} does not fit a model with per-layer embeddings, which looks each token up again. Use lora."
        )
    fields: dict[str, Any] = {"num_virtual_tokens": settings.virtual_tokens}
    if method == "prefix_tuning":
        return fields
    if method == "p_tuning":
        return {**fields, "encoder_hidden_size": 128}
    if settings.init_text is None:
        return {**fields, "prompt_tuning_init": "SAMPLE_VOCAB"}
    start = {"prompt_tuning_init_text": settings.init_text, "tokenizer_name_or_path": tokenizer}
    return {**fields, "prompt_tuning_init": "TEXT", **start}
