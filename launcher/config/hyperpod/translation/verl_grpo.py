"""Translates a verl recipe for GRPO."""

from pathlib import Path

from launcher.config.hyperpod.translation import shared, verl
from launcher.config.hyperpod.translation.ledger import Ledger
from launcher.settings.dotted import get, put

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_OF_THE_ENGINE = (
    *("name", "mode", "dtype", "load_format", "engine_kwargs", "enforce_eager", "cudagraph_capture_sizes"),
    *("enable_chunked_prefill", "enable_prefix_caching", "free_cache_engine", "gpu_memory_utilization"),
    *("max_model_len", "max_num_*", "*_parallel_size", "layered_summon", "multi_stage_wake_up"),
    *("update_weights_*", "skip_tokenizer_init", "skip_dump_dir", "calculate_log_probs", "logprobs_mode"),
    *("disable_log_stats", "prometheus", "trace", "val_kwargs", "prompt_length", "multi_turn", "agent"),
)
HARMLESS = (
    *verl.HARMLESS,
    *(f"rollout.{name}" for name in _OF_THE_ENGINE),
    # Speed, memory and logs.
    *("ref", "hybrid_engine", "nccl_timeout", "ray_*", "transfer_queue", "use_torch_compile", "ulysses_*"),
    *("entropy_checkpointing", "entropy_from_logits_with_chunking", "calculate_entropy", "balance_batch"),
    *("use_legacy_worker_impl", "esi_redundant_time", "log_val_generations", "rollout_data_dir"),
    *(
        "val_before_train",
        "data.return_*",
        "filter_overlong_prompts_workers",
        "split_seed",
        "data_loader_seed",
    ),
    # GRPO discounts nothing, and text has no images.
    *("algorithm.gamma", "algorithm.lam", "image_*", "video_key", "freeze_vision_tower"),
    # verl's actor for FSDP reads neither.
    *("actor.shuffle", "rollout_n"),
    # These are read only under a key that is checked.
    *("kl_ctrl", "kl_penalty", "kl_loss_*", "pf_ppo", "policy_loss", "tau_*", "loss_scale_factor"),
    *("entropy_advantage_*", "router_replay", "rollout_correction", "early_stopping", "custom_rollout"),
    *("reward_model", "reward_manager", "custom_reward_function", "data.truncation", "clip_ratio"),
)
_ONLY = {
    "algorithm.adv_estimator": ("grpo",),
    "algorithm.use_kl_in_reward": (False,),
    "algorithm.use_pf_ppo": (False,),
    "algorithm.rollout_correction.bypass_mode": (False,),
    "algorithm.rollout_correction.rollout_rs": (),
    "algorithm.rollout_correction.rollout_token_veto_threshold": (),
    f"{_ACTOR}.entropy_advantage": (False,),
    f"{_ACTOR}.policy_loss.loss_mode": ("vanilla",),
    f"{_ACTOR}.ppo_epochs": (1,),
    f"{_ACTOR}.router_replay.mode": ("disabled",),
    f"{_ROLLOUT}.agent.agent_loop_config_path": (),
    f"{_ROLLOUT}.agent.custom_async_server.path": (),
    f"{_ROLLOUT}.agent.default_agent_loop": ("single_turn_agent",),
    f"{_ROLLOUT}.do_sample": (True,),
    f"{_ROLLOUT}.enable_rollout_routing_replay": (False,),
    f"{_ROLLOUT}.ignore_eos": (False,),
    f"{_ROLLOUT}.multi_turn.enable": (False,),
    f"{_ROLLOUT}.multi_turn.tool_config_path": (),
    f"{_ROLLOUT}.over_sample_rate": (0,),
    f"{_ROLLOUT}.skip_rollout": (False,),
    "actor_rollout_ref.model.lora_dropout": (0,),
    "actor_rollout_ref.ref.model.path": (),
    "data.auto_convert_format": (False,),
    "trainer.critic_warmup": (0,),
    "trainer.early_stopping.enable": (False,),
    "trainer.use_custom_rollouts": (False,),
    "trainer.val_only": (False,),
}
"""Maps a key to the values, besides null, with which it asks for nothing that we lack."""
_LOSSES = {"token-mean": "dapo", "seq-mean-token-mean": "grpo"}
"""Maps verl's ways to average over tokens to TRL's."""
_BUILT_IN = Path(__file__).parent / "rewards" / "built_in.py"
_PRESETS = {"compute_score": "by_data_source", "gsm8k": "gsm8k"}


def translate(ledger: Ledger) -> str:
    for key, allowed in _ONLY.items():
        ledger.require(key, *allowed)
    updates = _batches(ledger)
    verl.model(ledger, "actor_rollout_ref.model")
    verl.optimiser(ledger, f"{_ACTOR}.optim", updates)
    ledger.copy(f"{_ACTOR}.grad_clip", "trainer.gradient_clip_val")
    verl.length(ledger, updates)
    verl.data(
        ledger, {"prompt": ledger.take("data.prompt_key"), "data_source": ledger.take("data.reward_fn_key")}
    )
    _order(ledger)
    _sampling(ledger)
    _loss(ledger)
    _clipping(ledger)
    _importance(ledger)
    if get(ledger.given, "grpo.rewards") is None:
        ledger.set("grpo.rewards", ["function"], "custom_reward_function")
        if get(ledger.given, "grpo.function") is None:
            _reward(ledger)
    return "grpo"


def _batches(ledger: Ledger) -> int:
    """Makes each of verl's updates a step, and returns how many of them verl takes on one rollout."""
    group = ledger.number(key := f"{_ROLLOUT}.n", 1)
    ledger.set("grpo.num_generations", group, key)
    sampled = ledger.number("data.train_batch_size", 1024)
    prompts = ledger.number(key := f"{_ACTOR}.ppo_mini_batch_size", sampled)
    if not 0 < prompts <= sampled or sampled % prompts:
        cure = f"Add {ledger.full(key)}={sampled}, or a divisor of that"
        ledger.refuse(key, f"must divide data.train_batch_size = {sampled}", cure)
        return 1
    ledger.set("model.global_batch_size", prompts * group, key)
    ledger.set("model.train_batch_size", ledger.take(key := f"{_ACTOR}.ppo_micro_batch_size_per_gpu", 1), key)
    updates: int = sampled // prompts
    ledger.set("grpo.updates_per_rollout", updates, "data.train_batch_size")
    return updates


def _order(ledger: Ledger) -> None:
    key = "data.shuffle"
    if get(ledger.ours, "model.data.mixture"):
        ledger.require(key, True, cure=f"Join the files of data.train_files, or add {ledger.full(key)}=true")
    elif ledger.take(key) is False:
        ledger.set("trainer.args.shuffle_dataset", False, key)


def _sampling(ledger: Ledger) -> None:
    for name in ("temperature", "top_p"):
        ledger.copy(f"{_ROLLOUT}.{name}", f"grpo.{name}")
    ledger.set("grpo.top_k", max(0, ledger.number(key := f"{_ROLLOUT}.top_k", 0)), key)
    ledger.set("grpo.apply_chat_template", True, "data.prompt_key")
    # In verl the data's length is only the default of the rollout's.
    default = ledger.number(default_key := "data.max_response_length", 512)
    longest = ledger.number(key := f"{_ROLLOUT}.response_length", default)
    ledger.yield_to(default_key, key)
    ledger.set("grpo.max_new_tokens", longest, key)
    ledger.set("model.max_context_width", ledger.number(key := "data.max_prompt_length", 512) + longest, key)
    if not ledger.take("data.filter_overlong_prompts"):
        cure = f"Add {ledger.full('data.filter_overlong_prompts')}=true, which drops long prompts"
        ledger.require("data.truncation", "error", cure=cure)
        ledger.set("model.data.max_lost_share", 0, "data.truncation")


def _loss(ledger: Ledger) -> None:
    ledger.require(key := f"{_ACTOR}.loss_agg_mode", *_LOSSES)
    ledger.set("trainer.args.loss_type", _LOSSES.get(str(ledger.peek(key, "token-mean"))), key)
    shared.without_router_loss(ledger, key)
    if ledger.take(key := "algorithm.norm_adv_by_std_in_grpo") is False:
        ledger.set("trainer.args.scale_rewards", "none", key)
    ledger.set("trainer.args.entropy_coef", ledger.take(key := f"{_ACTOR}.entropy_coeff") or None, key)
    key = f"{_ACTOR}.kl_loss_coef"
    price = ledger.take(key, 0.001) if ledger.take(f"{_ACTOR}.use_kl_loss") else 0
    ledger.set("grpo.kl_coef", price, key)
    if price:
        ledger.require(key := f"{_ACTOR}.kl_loss_type", "low_var_kl", "k3")
        # TRL would weight the estimate by the policy's ratio, which gives it another gradient than verl's.
        ledger.set("trainer.args.use_bias_correction_kl", False, key)


def _clipping(ledger: Ledger) -> None:
    both = ledger.peek(f"{_ACTOR}.clip_ratio", 0.2)
    keys = [f"{_ACTOR}.clip_ratio_{name}" for name in ("low", "high")]
    keys = [key if ledger.take(key) is not None else f"{_ACTOR}.clip_ratio" for key in keys]
    low, high = (ledger.number(key, 0.2) for key in keys)
    ledger.set("grpo.clip_range", low, keys[0])
    ledger.set("trainer.args.epsilon_high", high, keys[1])
    if f"{_ACTOR}.clip_ratio" not in keys and both not in (low, high):
        ledger.yield_to(f"{_ACTOR}.clip_ratio", keys[0])
    # verl caps the ratio where the advantage is negative, and TRL everywhere. Above the clip range, that is the same.
    cap = ledger.number(key := f"{_ACTOR}.clip_ratio_c", 3.0)
    if cap < 1 + high:
        cure = f"Add {ledger.full(key)}={1 + high:g}, or more"
        ledger.refuse(key, "has no counterpart below 1 + clip_ratio_high", cure)
    ledger.set("trainer.args.delta", cap, key)


def _importance(ledger: Ledger) -> None:
    """Translates the correction for the sampler, which verl applies only if that reports its probabilities."""
    key = "algorithm.rollout_correction.rollout_is"
    put(ledger.ours, "grpo.importance_cap", None)
    if ledger.peek(key) and ledger.peek(reports := f"{_ROLLOUT}.calculate_log_probs"):
        ledger.take(reports)
        cure = f"Add {ledger.full(key)}=token to weight each token, or null for no correction"
        ledger.require(key, "token", cure=cure)
        ledger.require(f"{key}_batch_normalize", False)
        ledger.set("grpo.importance_cap", ledger.take(key := f"{key}_threshold", 2.0), key)
    elif ledger.peek(key) and key in ledger.typed:
        cure = f"Add {ledger.full(f'{_ROLLOUT}.calculate_log_probs')}=true"
        ledger.refuse(key, "has no effect without the sampler's probabilities", cure)


def _reward(ledger: Ledger) -> None:
    own = f"Name a function of your own in {ledger.section}.grpo.function=FILE.py:NAME"
    if ledger.peek(key := "reward_model.reward_kwargs.reward_fn_name") == "llmj":
        ledger.refuse(key, "asks a judge on Amazon Bedrock, by code that only AWS's image has", own)
    else:
        cure = "Give the function these values as its defaults, and set this to null"
        for key in ("reward_model.reward_kwargs", "custom_reward_function.reward_kwargs"):
            ledger.require(key, cure=cure)
    ledger.require("custom_reward_function.lambda_arn", cure=own)
    ledger.require("reward_model.sandbox_fusion.url", cure=own)
    for key in ("reward_model.reward_manager", "reward_manager.name"):
        ledger.require(key, "naive", "prime", "batch")
    for key in ("reward_manager.source", "reward_model.reward_loop_source"):
        ledger.require(key, "register")
    name = ledger.take(key := "custom_reward_function.name", "compute_score")
    if ledger.take("reward_model.enable"):
        # verl then takes the model's score alone.
        ledger.set("grpo.rewards", ["model"], "reward_model.enable")
        ledger.copy("reward_model.model.path", "grpo.reward_model.hf_model_name_or_path")
        ledger.copy("reward_model.model.trust_remote_code", "grpo.reward_model.trust_remote_code")
    elif file := ledger.take("custom_reward_function.path"):
        ledger.set("grpo.function", f"{file}:{name}", "custom_reward_function.path")
    elif str(name) not in _PRESETS:
        ledger.refuse(key, "names a reward that only AWS's image has", own)
    else:
        ledger.set("grpo.function", f"{_BUILT_IN}:{_PRESETS[name]}", key)
