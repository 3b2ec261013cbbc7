"""Makes `accelerate launch` a job's command, and writes the config file that goes with it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from launcher.agent import contract
from launcher.plan import Job, Variable, Word
from launcher.settings.kinds import Device
from launcher.stages import commands
from launcher.stages.launchers import accelerate_flags
from validations.errors import Fault

CONFIG_FILE = "accelerate.yaml"

# accelerate starts several processes, on any device, only for the types that it hands to torchrun.
_UNSHARDED = {"distributed_type": "MULTI_GPU"}
_SHARDED = {
    "distributed_type": "FSDP",
    "fsdp_config": {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_reshard_after_forward": True,
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        "fsdp_cpu_ram_efficient_loading": True,
    },
}
_STRATEGIES = ("multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm")
_TRAINING_FLAGS = (
    *("use_", "fsdp_", "deepspeed_", "zero", "offload_", "gradient_", "megatron_lm_", "fp8_", "dynamo_"),
    *("parallelism_config_", "mixed_precision", "config_file"),
)


def check(flags: Mapping[str, object], key: str, *, for_recipe: bool) -> Iterable[Fault]:
    yield from accelerate_flags.check(flags, key)
    if len(chosen := [name for name in _STRATEGIES if flags.get(name)]) > 1:
        yield Fault(key, f"chooses both {chosen[0]} and {chosen[1]}", "Keep one")
    if for_recipe:
        for name, value in flags.items():
            if value and name.startswith(_TRAINING_FLAGS):
                cure = "Remove it, and set strategy and precision in the recipe"
                problem = "is for a script of your own; a recipe shards itself"
                yield Fault(f"{key}.{name}", problem, cure, value)
    elif path := flags.get("config_file"):
        try:
            _read(str(path))
        except (OSError, ValueError, yaml.YAMLError) as error:
            cure = "Name a file on this machine that `accelerate config` wrote; it is copied into the run"
            yield Fault(f"{key}.config_file", " ".join(str(error).split()), cure, path)


def with_accelerate(job: Job, flags: Mapping[str, object], program: Sequence[Word], *, shard: bool) -> Job:
    """Returns the job with its command and config file. `shard` says that the program leaves sharding to accelerate."""
    processes = job.nodes * job.processes_per_node
    flags = dict(flags)
    notes: tuple[str, ...] = ()
    if path := flags.pop("config_file", None):
        config = _read(str(path))
    elif flags.get("use_fsdp"):
        config = _SHARDED
    elif shard and job.device is Device.GPU and processes > 1 and not _has_strategy(flags):
        config = _SHARDED
        notes = (
            f"accelerate shards with FSDP ({CONFIG_FILE}); accelerate_launch_args.multi_gpu=true is DDP.",
        )
    else:
        config = _UNSHARDED
    if processes == 1:
        flags.pop("multi_gpu", None)  # accelerate refuses the flag for one process
    if job.nodes > 1 and (flags.get("use_deepspeed") or config["distributed_type"] == "DEEPSPEED"):
        flags["deepspeed_multinode_launcher"] = "standard"  # the one that needs no ssh

    command: tuple[Word, ...] = (
        *("python", "-m", "launcher.workloads.loopback", "accelerate.commands.launch"),
        *("--config_file", Variable(contract.STAGE_DIR, f"/{CONFIG_FILE}")),
        *("--num_machines", str(job.nodes), "--num_processes", str(processes)),
        *("--machine_rank", Variable("NODE_RANK")),
        *("--main_process_ip", Variable("MASTER_ADDR"), "--main_process_port", Variable("MASTER_PORT")),
        *accelerate_flags.words(flags),
        *commands.for_torchrun(program),
    )
    # Without this, each process's Accelerator on a CPU silently trains alone.
    env = {"ACCELERATE_USE_CPU": "true"} if job.device is Device.CPU else {}
    return replace(
        job,
        command=command,
        env={**env, **job.env},
        files={**job.files, CONFIG_FILE: yaml.safe_dump(config, sort_keys=False)},
        notes=(*job.notes, *notes),
    )


def _has_strategy(flags: Mapping[str, object]) -> bool:
    return flags.get("use_fsdp") is False or any(flags.get(name) for name in _STRATEGIES)


def _read(path: str) -> dict[str, Any]:
    config = yaml.safe_load(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    if not isinstance(config, dict) or "distributed_type" not in config:
        raise ValueError("the file has no distributed_type")
    if config.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE":
        raise ValueError("its compute_environment must be LOCAL_MACHINE, since it is read on the node")
    return config | _UNSHARDED if config["distributed_type"] in (False, "NO", "MULTI_CPU") else config
