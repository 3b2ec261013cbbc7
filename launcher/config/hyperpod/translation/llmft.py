"""Translates an LLMFT recipe. LLMFT's source is not published, so a key whose meaning is in doubt is refused."""

from launcher.config.hyperpod.translation import shared
from launcher.config.hyperpod.translation.ledger import Ledger
from launcher.settings.dotted import Tree, get, items
from launcher.settings.external import OUTPUT_KEYS, TRAINER_CONFIG
from validations.errors import Fault

HARMLESS = (
    *("force_rerun", "mlflow", "trainer_callbacks", "use_tensorboard", "use_wandb", "log_*"),
    *("train_data.name", "val_data.name", "val_data.limit", "train_val_split_*", "save_intermediate_*"),
    *("model_save_name", "attn_implementation", "device_map", "generation_cfg", "disable_fast_tokenizer"),
    *("strategy", "ref_offload", "grad_accum_dtype", "gradient_checkpointing_use_reentrant", "uneven_batch"),
    *("packing_samples", "ring_attn_size", "ring_head_stride", "ulysses_sequence_parallel_size"),
    *("disable_ds_ckpt", "load_checkpoint", "max_ckpt_*", "merge_weights", "override_training_dir"),
    *("save_hf_ckpt", "save_steps", "eval_steps", "gradient_clipping_threshold", "max_norm"),
)
_ARGS, _PEFT, _STEPS = "training_args", "model_config.peft_config", "datasets.preprocessor_cfgs"
_SAME = {
    "model_config.model_name_or_path": "model.hf_model_name_or_path",
    f"{_ARGS}.learning_rate": "model.optim.lr",
    f"{_ARGS}.adam_betas": "model.optim.betas",
    f"{_ARGS}.lr_scheduler": "model.optim.sched.name",
    f"{_ARGS}.max_epochs": "trainer.max_epochs",
    f"{_ARGS}.max_len": "model.max_context_width",
    f"{_ARGS}.train_batch_size": "model.global_batch_size",
    f"{_ARGS}.micro_train_batch_size": "model.train_batch_size",
    f"{_ARGS}.gradient_checkpointing": "model.activation_checkpointing",
    f"{_ARGS}.seed": "model.seed",
}
_COUNTS = {
    f"{_ARGS}.logging_steps": "trainer.log_every_n_steps",
    f"{_ARGS}.eval_steps": "trainer.val_check_interval",
    f"{_ARGS}.save_steps": "exp_manager.checkpoint_callback_params.every_n_train_steps",
    f"{_ARGS}.max_ckpt_num": "exp_manager.checkpoint_callback_params.save_top_k",
}
_ONLY = {
    "datasets.data_dir": (),
    "datasets.train_data.limit": (),
    "model_config.apply_chat_template": (False,),
    "model_config.lora_checkpoint_file_path": (),
    "model_config.multimodal": (False,),
    f"{_ARGS}.M": (1,),
    f"{_ARGS}.aux_loss_coef": (0,),
    f"{_ARGS}.l2": (0,),
    f"{_ARGS}.nll_loss_coef": (0,),
    f"{_ARGS}.pretrain_mode": (False,),
    f"{_ARGS}.resume_checkpoint_path": (),
    f"{_ARGS}.sampling_method": ("mc",),
    f"{_ARGS}.trainer_type": ("sft", "dpo"),
}
"""Maps a key to the values, besides null, with which it asks for nothing that we lack."""
_STEP_OPTIONS = {
    "TrainingSFTSampleConverter": (),
    "Seq2SeqTokensProcessor": ("chat_template_name", "enable_thinking", "ignore_prompt_labels"),
    "DropColumns": ("column_names",),
    "TrainingPOSampleConverter": ("key_map", "prompt_key"),
    "ApplyChatTemplate": (),
    "SelectColumns": ("selected_columns",),
    "TokenizeSampleDPO": ("max_prompt_length", "max_completion_length"),
}
_NO_LIMIT = 100_000_000


def translate(ledger: Ledger) -> str:
    """Returns the method."""
    is_dpo = ledger.peek(f"{_ARGS}.trainer_type") == "dpo"
    for theirs, ours in _SAME.items():
        ledger.copy(theirs, ours)
    for theirs, ours in _COUNTS.items():
        ledger.copy_if_positive(theirs, ours)
    for key, allowed in _ONLY.items():
        ledger.require(key, *allowed)
    if ledger.number(key := f"{_ARGS}.max_samples", _NO_LIMIT) < _NO_LIMIT:
        ledger.require(key)
    shared.warm_up_share(ledger, f"{_ARGS}.lr_warmup_ratio")
    shared.output(ledger, OUTPUT_KEYS["llmft"].removeprefix(f"{TRAINER_CONFIG}."))
    _clipping(ledger)
    _adapter(ledger)
    shared.weight_decay(ledger, f"{_ARGS}.weight_decay", 0)
    _data(ledger, is_dpo)
    sharding = f"{_ARGS}.strategy.fsdp_config.sharding_strategy"
    if ledger.take(sharding, "NO_SHARD") != "NO_SHARD":
        ledger.set("model.strategy", "fsdp", sharding)
    if is_dpo:
        shared.dpo(ledger, _ARGS)
    return "dpo" if is_dpo else "sft"


def _clipping(ledger: Ledger) -> None:
    threshold, norm = f"{_ARGS}.gradient_clipping_threshold", f"{_ARGS}.max_norm"
    if not ledger.take(switch := f"{_ARGS}.gradient_clipping", True):
        ledger.set("trainer.gradient_clip_val", 0, switch)
        return
    # Their recipes have both keys at 1, so the one that differs is the one that is meant.
    changed = {key: value for key in (norm, threshold) if (value := ledger.take(key, 1)) != 1}
    if len(set(map(str, changed.values()))) > 1:
        ledger.refuse(
            norm, f"contradicts gradient_clipping_threshold = {changed[threshold]}", "Make them equal"
        )
    for key, value in changed.items():
        ledger.set("trainer.gradient_clip_val", value, key)


def _adapter(ledger: Ledger) -> None:
    if not ledger.peek(_PEFT):
        ledger.take(_PEFT)
        return
    ledger.require(f"{_PEFT}.peft_type", "lora", "LORA")
    ledger.require(f"{_PEFT}.task_type", "CAUSAL_LM")
    ledger.require(f"{_PEFT}.bias", "none")
    ledger.set("model.peft.peft_type", "dora" if ledger.take(key := f"{_PEFT}.use_dora") else "lora", key)
    # The defaults are PEFT's.
    ledger.set("model.peft.rank", ledger.take(key := f"{_PEFT}.r", 8), key)
    ledger.set("model.peft.alpha", ledger.take(key := f"{_PEFT}.lora_alpha", 8), key)
    for name in ("use_rslora", "modules_to_save"):
        ledger.copy(f"{_PEFT}.{name}", f"model.peft.args.{name}")
    shared.lora_layers(ledger, _PEFT)


def _data(ledger: Ledger, is_dpo: bool) -> None:
    steps = _preprocessors(ledger)
    tokens, pairs = steps.get("Seq2SeqTokensProcessor", {}), steps.get("TrainingPOSampleConverter", {})
    columns = {"prompt": pairs.get("prompt_key")}
    columns |= {side: get(pairs, f"key_map.{side}") for side in ("chosen", "rejected")}
    key_map = pairs.get("key_map") or {}
    if not isinstance(key_map, dict) or key_map.keys() - {"chosen", "rejected"}:
        ledger.refuse(_STEPS, "has a key_map with other keys than chosen and rejected", "Remove them")
    files = (f"datasets.{side}_data.file_path" for side in ("train", "val"))
    shared.data(ledger, next(files), next(files), "datasets.train_val_split_ratio", columns)

    templates = {"model_config.chat_template_key": ledger.take("model_config.chat_template_key")}
    for key, name in (templates | {_STEPS: tokens.get("chat_template_name")}).items():
        if name and not get(ledger.given, "model.data.chat_template"):
            cure = (
                f"Set {ledger.section}.model.data.chat_template to a Jinja file, or to the model for its own"
            )
            ledger.refuse(key, "names a chat template that only AWS's image has", cure)
    ledger.set("model.data.chat_template_kwargs.enable_thinking", tokens.get("enable_thinking"), _STEPS)
    if tokens.get("ignore_prompt_labels") is False:
        ledger.set("model.data.loss_on_prompt", True, _STEPS)
    if is_dpo and steps:
        ledger.set("dpo.apply_chat_template", "ApplyChatTemplate" in steps, _STEPS)
    limits = {part: get(steps, f"TokenizeSampleDPO.max_{part}_length") for part in ("prompt", "completion")}
    for part, limit in limits.items():
        ledger.set(f"dpo.max_{part}_tokens", limit, _STEPS)
    if all(type(limit) is int for limit in limits.values()):
        width = min(both := sum(limits.values()), ledger.number(f"{_ARGS}.max_len", both))
        ledger.set("model.max_context_width", width, f"{_ARGS}.max_len")


def _preprocessors(ledger: Ledger) -> dict[str, Tree]:
    steps = {}
    for number, step in enumerate(items(ledger.take(_STEPS))):
        name, key = str(get(step, "type")), ledger.full(f"{_STEPS}.{number}")
        if name not in _STEP_OPTIONS:
            problem = "has no counterpart, and would change the data"
            ledger.faults.append(Fault(key, problem, f"Apply it beforehand, and drop it with '~{key}'", name))
            continue
        steps[name] = step
        for option in sorted(step.keys() - {"type", *_STEP_OPTIONS[name]}):
            if step[option]:
                problem = "has no counterpart, and would change the data"
                ledger.faults.append(Fault(f"{key}.{option}", problem, "Remove it", step[option]))
    return steps
