"""Refuses the combinations of training settings that cannot work. The faults' keys are relative to the stage."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.settings.data_source import is_hub_name
from launcher.settings.training import PROMPT_METHODS, ModelSettings, Strategy, TrainingData, TrainingSettings
from validations import parallelism
from validations.errors import Fault
from validations.parallelism import Layout

DEFAULT_WIDTH = 2048

_HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads", "n_head", "num_heads")
_EXPERT_FIELDS = ("num_local_experts", "num_experts", "n_routed_experts")
_CLASSIFIER_FIELDS = ("num_labels", "id2label", "label2id", "problem_type")
_CHECKPOINTS = "exp_manager.checkpoint_callback_params"
_VALIDATION_ARGUMENTS = ("eval_strategy", "eval_steps", "eval_delay", "eval_on_start")

OWNED_ARGUMENTS = {
    "output_dir": "exp_manager.exp_dir",
    "max_steps": "trainer.max_steps",
    "num_train_epochs": "trainer.max_epochs",
    "per_device_train_batch_size": "model.train_batch_size",
    "per_device_eval_batch_size": "model.val_batch_size",
    "auto_find_batch_size": "model.train_batch_size",
    "gradient_accumulation_steps": "trainer.accumulate_grad_batches",
    "train_sampling_strategy": "model.data.packing",
    "seed": "model.seed",
    "bf16": "trainer.precision",
    "fp16": "trainer.precision",
    "use_cpu": "trainer.accelerator",
    "ddp_timeout": "trainer.process_group_timeout",
    "deepspeed": "model.deepspeed_config",
    **dict.fromkeys(("fsdp", "fsdp_config", "parallelism_config"), "model.strategy"),
    **dict.fromkeys(("save_strategy", "save_steps", "save_total_limit", "save_only_model"), _CHECKPOINTS),
    **dict.fromkeys(("resume_from_checkpoint", "enable_jit_checkpoint"), _CHECKPOINTS),
    "load_best_model_at_end": f"{_CHECKPOINTS}.monitor=val_loss",
}
"""Maps each Trainer argument that the launcher's arithmetic or checkpoints depend on to the key that sets it."""


def strategy_of(model: ModelSettings, layout: Layout) -> tuple[Strategy, int]:
    """Returns the strategy that will run, and its FSDP shard degree."""
    if model.strategy not in (None, "fsdp"):
        return model.strategy or "ddp", 1
    shards = model.strategy or model.expert_model_parallel_degree > 1
    degree = model.shard_degree or (layout.sharding_ranks if shards else 1)
    return ("fsdp" if degree > 1 else "ddp"), degree


def language_fields(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the language model's fields. A model with towers keeps them in `text_config`, beneath any overrides."""
    inner = config.get("text_config")
    return {**inner, **config} if isinstance(inner, Mapping) else config


def head_counts(config: Mapping[str, Any]) -> dict[str, int]:
    config = language_fields(config)
    return {name: config[name] for name in _HEAD_FIELDS if isinstance(config.get(name), int)}


def position_limit(config: Mapping[str, Any]) -> int | None:
    config = language_fields(config)
    limit = config.get("max_position_embeddings") or config.get("n_positions")
    return limit if isinstance(limit, int) else None


def check_context_width(model: ModelSettings, config: Mapping[str, Any]) -> Iterator[Fault]:
    width, limit = model.max_context_width, position_limit(config)
    if width and limit and width > limit and not model.fit_context_width:
        cure = (
            f"Use at most {limit}, or raise that field in model.config_overrides if the positions are rotary"
        )
        yield Fault("model.max_context_width", f"the model's max_position_embeddings is {limit}", cure, width)


def check_training(settings: TrainingSettings, layout: Layout, on_gpu: bool) -> Iterator[Fault]:
    model, trainer = settings.model, settings.trainer
    yield from _check_arithmetic(settings, layout)
    yield from _check_model(model)
    yield from _check_strategy(model, layout)
    yield from _check_selection(settings)
    is_sharded = strategy_of(model, layout)[0] == "fsdp" or layout.tensor_degree > 1
    if trainer.precision == "fp16" and not on_gpu:
        yield Fault("trainer.precision", "needs a GPU", "Use bf16 or fp32", "fp16")
    elif trainer.precision == "fp16" and is_sharded:
        problem = "FSDP and tensor parallelism have no loss scaling here"
        yield Fault("trainer.precision", problem, "Use bf16 or fp32, or model.strategy=zero3", "fp16")
    if not on_gpu and (model.attn_implementation or "").startswith("flash_attention"):
        yield Fault("model.attn_implementation", "needs a GPU", "Use sdpa", model.attn_implementation)
    schedule = model.optim.sched
    if schedule.min_lr and (schedule.name != "cosine" or schedule.min_lr > model.optim.lr):
        problem = f"must be at most lr ({model.optim.lr}), and needs the schedule cosine"
        yield Fault("model.optim.sched.min_lr", problem, "Lower it, or set it to 0", schedule.min_lr)
    for name in (name for name in trainer.args if name in OWNED_ARGUMENTS):
        yield Fault(f"trainer.args.{name}", "the launcher sets this", f"Use {OWNED_ARGUMENTS[name]}")


def _check_selection(settings: TrainingSettings) -> Iterator[Fault]:
    """Refuses keeping the best checkpoint, or stopping early, where there is no validation loss to follow."""
    experiment, trainer = settings.exp_manager, settings.trainer
    policy, key = experiment.checkpoint_callback_params, experiment.selection_key
    monitor, mode = ("val_loss", "min") if experiment.keeps_best else ("step", "max")
    if policy.mode not in (None, mode):
        cure = f"Use {mode}, or change {_CHECKPOINTS}.monitor"
        yield Fault(f"{_CHECKPOINTS}.mode", f"does not suit monitor={monitor}", cure, policy.mode)
    if key is None:
        return
    if hasattr(settings, "grpo") or hasattr(settings, "ppo"):
        yield Fault(key, "PPO and GRPO have no validation loss that tells a better model", "Remove it")
        return
    if trainer.limit_val_batches == 0:
        yield Fault(
            key, "needs validation, which trainer.limit_val_batches=0 turns off", "Remove one of the two"
        )
    if lacks_validation_data(settings.model.data):
        yield Fault(key, "needs validation data", "Set model.data.val_dir, or model.data.val_share above 0")
    if policy.save_top_k == 0:
        problem = "needs checkpoints, and checkpoint_callback_params.save_top_k=0 takes none"
        yield Fault(key, problem, "Set save_top_k=1")
    for name in (name for name in _VALIDATION_ARGUMENTS if name in trainer.args):
        problem = f"the launcher schedules validation for {key}"
        yield Fault(f"trainer.args.{name}", problem, "Use trainer.val_check_interval")


def lacks_validation_data(data: TrainingData, *, reads_fallback: bool = False) -> bool:
    """Returns whether that is certain. A folder or an earlier stage's output may bring some, which the job checks."""
    fallback = data.fallback if reads_fallback else None
    place, split = (fallback.path, fallback.val_split) if fallback else (data.train_dir, data.val_split)
    if data.val_share or data.val_dir or not place:
        return False
    if is_hub_name(place):
        return not split
    return not place.startswith("/") or os.path.isfile(place)


def _check_arithmetic(settings: TrainingSettings, layout: Layout) -> Iterator[Fault]:
    model = settings.model
    heads = head_counts(model.known_config)
    yield from parallelism.check_tensor_degree("model.tensor_model_parallel_degree", layout, heads)
    if layout.processes % layout.tensor_degree:
        return
    yield from parallelism.check_shard_degree("model.shard_degree", layout, model.shard_degree or 1)
    if model.global_batch_size:
        yield from parallelism.check_global_batch(
            "model.global_batch_size",
            layout,
            model.global_batch_size,
            model.train_batch_size,
            settings.trainer.accumulate_grad_batches,
        )


def _check_model(model: ModelSettings) -> Iterator[Fault]:
    method = model.peft.peft_type
    yield from check_context_width(model, model.known_config)
    yield from _check_heads(model)
    if model.is_new and not model.hf_model_name_or_path and "model_type" not in model.architecture:
        cure = "Set model_type and the sizes there, or name a model in model.hf_model_name_or_path"
        yield Fault("model.architecture", "a new model needs one", cure)
    for name in (name for name in _CLASSIFIER_FIELDS if name in model.config_overrides):
        problem = (
            "is for a classifier, but this stage trains a language model on the text and learns no label"
        )
        cure = "Remove it. Write each label as a completion, or train a classifier with training_cfg.entry_script"
        yield Fault(f"model.config_overrides.{name}", problem, cure)
    if model.is_new and method:
        cure = "Name a trained model in model.hf_model_name_or_path, or add the stage peft after this one"
        yield Fault("model.peft.peft_type", "would adapt random weights that are never saved", cure, method)
    if method == "prefix_tuning" and model.activation_checkpointing is True:
        yield Fault(
            "model.activation_checkpointing", "cannot recompute a learned prefix", "Turn it off", True
        )
    if model.peft.init_text is not None and method != "prompt_tuning":
        yield Fault("model.peft.init_text", "only prompt_tuning starts from text", "Remove it")
    if model.peft.args and method in (None, "bottleneck"):
        yield Fault("model.peft.args", "only the methods of the PEFT library take these", "Remove them")


def _check_heads(model: ModelSettings) -> Iterator[Fault]:
    config = language_fields(model.known_config)
    multiples = [("num_key_value_heads", "num_attention_heads")]
    # In other families a head's width is free.
    if config.get("model_type") in ("bert", "llama", "opt"):
        multiples.append(("num_attention_heads", "hidden_size"))
    for part, whole in multiples:
        count, total = config.get(part), config.get(whole)
        if type(count) is int and type(total) is int and min(count, total) > 0 and total % count:
            section = "config_overrides" if {part, whole} & set(model.config_overrides) else "architecture"
            cure = f"Use {parallelism.nearest(count, parallelism.divisors(total))}, or change that"
            yield Fault(f"model.{section}.{part}", f"does not divide {whole} = {total}", cure, count)


def _check_strategy(model: ModelSettings, layout: Layout) -> Iterator[Fault]:
    strategy, _ = strategy_of(model, layout)
    method, tensor = model.peft.peft_type, layout.tensor_degree
    is_deepspeed = model.uses_deepspeed
    if (model.shard_degree or 1) > 1 and strategy != "fsdp":
        cure = "Set model.strategy=fsdp, or remove the degree"
        yield Fault("model.shard_degree", f"is for FSDP, not {strategy}", cure, model.shard_degree)
    if model.deepspeed_config and not is_deepspeed:
        cure = "Set model.strategy to zero1, zero2 or zero3, whichever is the file's stage"
        yield Fault("model.deepspeed_config", f"{strategy} would ignore it", cure, model.deepspeed_config)
    is_adamw = model.optim.name == "adamw" or model.optim.name.startswith(("adamw_torch", "adamw_apex"))
    if is_deepspeed and not is_adamw:
        yield Fault("model.optim.name", "ZeRO's checkpoints hold Adam's state", "Use adamw", model.optim.name)
    if tensor > 1 and (is_deepspeed or method):
        problem = f"does not work together with {method or strategy}"
        yield Fault("model.tensor_model_parallel_degree", problem, "Use 1, with model.strategy=fsdp", tensor)
    if (method, strategy) in (("qlora_4bit", "zero3"), ("qlora_8bit", "zero3"), ("qlora_8bit", "fsdp")):
        cure = "Use model.strategy=fsdp with peft_type=qlora_4bit or lora, or use model.strategy=ddp"
        yield Fault("model.strategy", f"cannot shard the quantised weights of {method}", cure, strategy)
    if method in PROMPT_METHODS and strategy == "zero3":
        yield Fault("model.strategy", f"cannot shard the encoder of {method}", "Use fsdp or zero2", strategy)


def check_experts(
    model: ModelSettings, layout: Layout, config: Mapping[str, Any], *, is_dense: bool = False
) -> Iterator[Fault]:
    """Checks expert parallelism against the layout, and against what is known of the model's config."""
    key, degree = "model.expert_model_parallel_degree", model.expert_model_parallel_degree
    if degree == 1:
        return
    strategy, shard_degree = strategy_of(model, layout)
    config = language_fields(config)
    counts = {name: config[name] for name in _EXPERT_FIELDS if type(config.get(name)) is int}
    is_split = layout.tensor_degree > 1 and "tensor parallelism"
    if other := model.peft.peft_type or is_split or (model.strategy not in (None, "fsdp") and strategy):
        yield Fault(key, f"does not work together with {other}", "Use 1, or remove that", degree)
    elif is_dense:
        yield Fault(key, f"a {config['model_type']} model has no experts", "Use 1", degree)
    else:
        yield from parallelism.check_expert_degree(key, degree, shard_degree, counts)
