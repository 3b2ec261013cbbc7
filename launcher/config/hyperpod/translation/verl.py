"""Translates a verl recipe for SFT or DPO, and what GRPO shares with those. The meanings are verl 0.5's and 0.7's."""

from collections.abc import Mapping

from launcher.config.hyperpod.translation import shared
from launcher.config.hyperpod.translation.ledger import Ledger
from launcher.settings.dotted import get

HARMLESS = (
    # Logs, profiles and checkpoints.
    *("_target_", "mlflow", "trainer_callbacks", "*profile*", "*nsight_options", "checkpoint", "logger"),
    *("project_name", "experiment_name", "default_hdfs_dir", "*ckpt*", "resume_mode", "*_freq"),
    *("merge_lora_*", "is_saving_checkpoint_in_lora", "val_max_samples", "val_batch_size", "validation_*"),
    # Speed and memory.
    *("engine", "fsdp_config", "strategy", "device", "*micro_batch_size*"),
    *("*max_token_len_per_gpu", "*use_dynamic_bsz", "use_remove_padding", "pad_mode", "use_shm", "use_liger"),
    *("*fused_kernel*", "tiled_mlp", "enable_activation_offload", "attn_implementation", "*num_workers"),
    # These are read only under a key that is checked.
    *("lora_alpha", "lora_dropout", "target_modules", "target_parameters", "exclude_modules"),
    *("num_cycles", "min_lr_ratio"),
    *("optim.total_training_steps", "lr_warmup_steps*", "train_val_split_ratio", "custom_cls.name"),
    # AWS's scripts set these whatever the method.
    *("critic", "reward_model.model"),
    # Checks that ours replace.
    *("ignore_input_ids_mismatch", "remove_invalid_samples", "trust_remote_code", "train_max_samples"),
)


def refuses_megatron(ledger: Ledger) -> bool:
    keys = {
        "actor_rollout_ref.actor.strategy": ledger.peek("actor_rollout_ref.actor.strategy") == "megatron",
        "engine": ledger.peek("engine.tensor_model_parallel_size") is not None,
    }
    for key in (key for key, is_megatron in keys.items() if is_megatron):
        problem = "is for Megatron, whose layer names and optimiser keys are not translated"
        ledger.refuse(key, problem, "Run it in verl, or start from a recipe for FSDP")
    return any(keys.values())


def translate(ledger: Ledger) -> str:
    """Returns the method."""
    is_dpo = any(ledger.peek(key) for key in ("data.chosen_key", "trainer.beta", "trainer.loss_type"))
    model(ledger, "model")
    if ledger.take(key := "actor_rollout_ref.model.path") and "model.path" not in ledger.typed:
        ledger.copy(key, "model.hf_model_name_or_path")  # AWS's scripts for DPO name the model there.
    optimiser(ledger, "optim")
    length(ledger)
    names = ("prompt", "chosen", "rejected") if is_dpo else ("messages",)
    data(ledger, {name: ledger.take(f"data.{name}_key") for name in names})
    ledger.copy("data.max_length", "model.max_context_width")
    ledger.copy("data.train_batch_size", "model.global_batch_size")
    ledger.set("model.train_batch_size", ledger.take(key := "data.micro_batch_size_per_gpu", 1), key)
    ledger.copy("engine.seed", "model.seed")
    ledger.require("engine.forward_only", False)
    ledger.require("data.truncation", "right", "error")
    if ledger.peek("data.truncation") == "error":
        ledger.set("model.data.max_lost_share", 0, "data.truncation")
    if is_dpo:
        shared.dpo(ledger, "trainer")
        ledger.set("dpo.apply_chat_template", True, "data.prompt_key")
        ledger.require("trainer.training_mode", "auto")
    ledger.require("data.shuffle", True)
    return "dpo" if is_dpo else "sft"


def model(ledger: Ledger, section: str) -> None:
    ledger.copy(f"{section}.path", "model.hf_model_name_or_path")
    ledger.copy(f"{section}.trust_remote_code", "model.trust_remote_code")
    ledger.copy(f"{section}.enable_gradient_checkpointing", "model.activation_checkpointing")
    ledger.set("model.strategy", "fsdp", f"{section}.path")
    if ledger.take(key := f"{section}.tokenizer_path") != ledger.peek(f"{section}.path"):
        ledger.copy(key, "model.tokenizer")
    for name in ledger.names_in(key := f"{section}.override_config"):
        if name != "attn_implementation":
            ledger.copy(f"{key}.{name}", f"model.config_overrides.{name}")
    cure = f"Set it to null, and name a Jinja file in {ledger.section}.model.data.chat_template"
    ledger.require(f"{section}.custom_chat_template", cure=cure)
    for name in ("external_lib", "hf_config_path", "lora_adapter_path", "patched_model_path"):
        ledger.require(f"{section}.{name}")
    ledger.require(f"{section}.patch_full_model", False)
    if ledger.number(key := f"{section}.lora_rank", 0) > 0:
        ledger.set("model.peft.peft_type", "lora", key)
        ledger.copy(key, "model.peft.rank")
        ledger.set("model.peft.alpha", ledger.take(key := f"{section}.lora_alpha", 16), key)
        shared.lora_layers(ledger, section)


def optimiser(ledger: Ledger, section: str, updates: int = 1) -> None:
    """One of verl's steps is so many `updates`, each of which is a step here."""
    ledger.copy(f"{section}.lr", "model.optim.lr")
    ledger.copy(f"{section}.betas", "model.optim.betas")
    ledger.copy(f"{section}.clip_grad", "trainer.gradient_clip_val")
    shared.weight_decay(ledger, f"{section}.weight_decay", 0.01)
    ledger.require(f"{section}.optimizer", "AdamW")
    ledger.require(f"{section}.optimizer_impl", "torch.optim")
    ledger.require(f"{section}.override_optimizer_config")
    if ledger.number(key := f"{section}.lr_warmup_steps", -1) > 0:
        ledger.copy_if_positive(key, "model.optim.sched.warmup_steps", updates)
    else:
        shared.warm_up_share(ledger, f"{section}.lr_warmup_steps_ratio")
    # The older name wins, as in verl.
    older, newer = f"{section}.warmup_style", f"{section}.lr_scheduler_type"
    for key in (older, newer):
        ledger.require(key, "constant", "cosine")
    ledger.yield_to(newer, older)
    is_cosine = ledger.peek(older, ledger.peek(newer)) == "cosine"
    ledger.set("model.optim.sched.name", "cosine" if is_cosine else "constant_with_warmup", newer)
    if is_cosine:
        ledger.require(f"{section}.num_cycles", 0.5)
        least = ledger.number(key := f"{section}.min_lr_ratio", 0) * ledger.number(f"{section}.lr", 0)
        ledger.set("model.optim.sched.min_lr", float(f"{least:.12g}"), key)
    if updates > 1:
        how = f"verl keeps the rate for the {updates} updates of a rollout, and here it moves with each"
        if is_cosine:
            ledger.approximate(
                older if ledger.peek(older) else newer, "model.optim.sched.name", "cosine", how
            )
        if warm_up := get(ledger.ours, ours := "model.optim.sched.warmup_steps"):
            key = f"{section}.lr_warmup_steps{'_ratio' if warm_up < 1 else ''}"
            ledger.approximate(key, ours, warm_up, how)


def length(ledger: Ledger, updates: int = 1) -> None:
    checkpoints = "exp_manager.checkpoint_callback_params"
    for name in ("nnodes", "n_gpus_per_node"):
        ledger.take(f"trainer.{name}")  # The recipe's own `trainer` agrees with these by now.
    ledger.copy("trainer.total_epochs", "trainer.max_epochs")
    steps = ledger.number(key := "trainer.total_training_steps", 0)
    if steps > 0 and not get(ledger.given, "trainer.max_epochs"):
        how = "verl also stops after total_epochs, and here the steps are taken in full"
        ledger.approximate(key, "trainer.max_steps", steps * updates, how)
    ledger.copy_if_positive("trainer.test_freq", "trainer.val_check_interval", updates)
    ledger.copy_if_positive("trainer.save_freq", f"{checkpoints}.every_n_train_steps", updates)
    for name in ("max_ckpt_to_keep", "max_actor_ckpt_to_keep"):
        ledger.copy_if_positive(f"trainer.{name}", f"{checkpoints}.save_top_k")
    ledger.set("trainer.log_every_n_steps", 1, "trainer.logger")
    ledger.require("trainer.resume_from_path")
    shared.output(ledger, "trainer.default_local_dir")


def data(ledger: Ledger, columns: Mapping[str, object]) -> None:
    shared.data(ledger, "data.train_files", "data.val_files", "data.train_val_split_ratio", columns)
    ledger.require("data.custom_cls.path")
    ledger.require("data.train_max_samples", -1, 0)
    ledger.copy("data.seed", "model.seed")
    for key in ("data.chat_template_kwargs", "data.apply_chat_template_kwargs"):
        for name in ledger.names_in(key):
            ledger.copy(f"{key}.{name}", f"model.data.chat_template_kwargs.{name}")
