"""The flags of `accelerate launch`, so that they can be checked and spelled without importing accelerate."""

from collections.abc import Iterable, Mapping

from validations.errors import Fault, suggest
from validations.types import spell


def _names(words: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + word for word in words.split())


SWITCHES = _names(
    """quiet debug multi_gpu enable_cpu_affinity same_network downcast_bf16 tpu_use_sudo no_tpu_cluster
    dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation fp8_use_autocast_during_eval
    use_deepspeed use_fsdp use_parallelism_config use_megatron_lm"""
)
REPEATED = _names("vm env")
TRUE_UNLESS_EMPTY = _names("parallelism_config_sp_seq_length_is_variable") | _names(
    """use_custom_fsdp no_load_optim eod_mask_loss overlap_cpu_optimizer_d2h_h2d no_save_optim
    optimizer_cpu_offload use_precision_aware_optimizer""",
    "megatron_lm_",
)
"""accelerate reads these with `bool(text)`, to which `false` is true."""
VALUES = frozenset[str]().union(
    TRUE_UNLESS_EMPTY,
    _names(
        """config_file mixed_precision num_cpu_threads_per_process dynamo_backend dynamo_mode gpu_ids tee
        log_dir role rdzv_backend rdzv_conf max_restarts monitor_interval main_training_function
        deepspeed_config_file deepspeed_moe_layer_cls_names zero_stage zero3_init_flag zero3_save_16bit_model
        offload_optimizer_device offload_param_device offload_optimizer_nvme_path offload_param_nvme_path
        gradient_accumulation_steps gradient_clipping"""
    ),
    _names(
        """version offload_params min_num_params sharding_strategy reshard_after_forward auto_wrap_policy
        transformer_layer_cls_to_wrap backward_prefetch state_dict_type forward_prefetch use_orig_params
        cpu_ram_efficient_loading sync_module_states activation_checkpointing
        activation_checkpointing_offload""",
        "fsdp_",
    ),
    _names(
        """tp_degree pp_degree decoder_last_pipeline_num_layers num_micro_batches sequence_parallelism
        recompute_activations use_distributed_optimizer gradient_clipping recompute_granularity
        recompute_method recompute_num_layers attention_backend expert_model_parallel_size
        context_parallel_size attention_dropout hidden_dropout attention_softmax_in_fp32
        expert_tensor_parallel_size calculate_per_token_loss use_rotary_position_embeddings""",
        "megatron_lm_",
    ),
    _names(
        """backend margin interval format amax_history_len amax_compute_algo override_linear_precision
        enable_fsdp_float8_all_gather pad_inner_dim""",
        "fp8_",
    ),
    _names(
        """dp_replicate_size dp_shard_size tp_size cp_size cp_backend cp_comm_strategy sp_size sp_backend
        sp_seq_length sp_attn_implementation""",
        "parallelism_config_",
    ),
)
CHOICES = {
    "mixed_precision": ("no", "fp16", "bf16", "fp8"),
    "dynamo_mode": ("default", "reduce-overhead", "max-autotune"),
    "fsdp_version": ("1", "2"),
}
RESERVED = {
    flag: cure
    for flags, cure in {
        "num_processes": "Set trainer.devices, or run.ntasks_per_node for a script (default: all)",
        "num_machines": "Set trainer.num_nodes, or run.nodes for a script",
        "cpu tpu tpu_cluster": "Choose the hardware with instance_type",
        "module no_python": "Name the program with entry_script or entry_module",
        "aws_access_key_id aws_secret_access_key": "Use cluster=sm_jobs to run on SageMaker",
        """machine_rank main_process_ip main_process_port mpirun_hostfile deepspeed_hostfile
        deepspeed_exclusion_filter deepspeed_inclusion_filter deepspeed_multinode_launcher""": (
            "Remove it; the cluster chooses and joins the nodes"
        ),
    }.items()
    for flag in flags.split()
}
"""Flags that say where the processes run, which is the job's to say, and what to set in their place."""


def named(flags: Mapping[str, object]) -> dict[str, object]:
    """The flags that are set, by accelerate's own names: `--use-fsdp` is `use_fsdp`."""
    return {name.lstrip("-").replace("-", "_"): value for name, value in flags.items() if value is not None}


def check(flags: Mapping[str, object], key: str) -> Iterable[Fault]:
    for name, value in flags.items():
        where = f"{key}.{name}"
        if name in RESERVED:
            yield Fault(where, "is decided by the job", RESERVED[name])
        elif name not in SWITCHES | REPEATED | VALUES:
            known = SWITCHES | REPEATED | VALUES | set(RESERVED)
            cure = suggest(name, known) or "See `accelerate launch --help`"
            yield Fault(where, "is not a flag of accelerate launch", cure)
        elif name in SWITCHES and not isinstance(value, bool):
            yield Fault(where, "is a switch", "Use true or false", value)
        elif any(isinstance(item, dict | list) for item in _items(value)):
            yield Fault(where, "takes a value or a list of values", "Write each flag as its own key", value)
        elif name in CHOICES and _spell(name, value) not in CHOICES[name]:
            yield Fault(where, "is not a choice", suggest(_spell(name, value), CHOICES[name]), value)


def words(flags: Mapping[str, object]) -> Iterable[str]:
    for name, value in flags.items():
        if name in SWITCHES:
            yield from [f"--{name}"] if value else []
        elif name in REPEATED:
            yield from (f"--{name}={spell(item)}" for item in _items(value))
        else:
            yield f"--{name}={_spell(name, value)}"


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _spell(name: str, value: object) -> str:
    if value is False and name in TRUE_UNLESS_EMPTY:
        return ""
    # YAML reads their choice `no` as false.
    if value is False and name in ("mixed_precision", "dynamo_backend"):
        return "no"
    return ",".join(map(spell, _items(value)))
