"""Plans what samples a stage's rollouts: checks the keys of the engine, and gives vLLM its nodes."""

from collections.abc import Iterable
from dataclasses import replace

from launcher.plan import Job, Variable
from launcher.settings.rlhf import VLLM_MEMORY_SHARE, Sampling, obstacle_to_vllm
from launcher.settings.training_rules import strategy_of
from launcher.stages import commands
from launcher.stages.training.stage import Training
from validations.errors import Fault
from validations.memory.verdict import format_bytes
from validations.parallelism import counted, divisors

_OUR_ARGUMENTS = {
    "tensor_parallel_size": "Use {}.vllm.tensor_parallel_degree",
    "dtype": "Use trainer.precision",
    "max_model_len": "Use model.max_context_width",
    "hf_overrides": "Use model.config_overrides",
    **dict.fromkeys(("pipeline_parallel_size", "data_parallel_size", "logprobs_mode"), "Remove it"),
    **dict.fromkeys(("model", "revision", "load_format", "enable_lora", "generation_config"), "Remove it"),
}


def check(stage: Training, section: str, options: Sampling) -> Iterable[Fault]:
    settings, vllm, key = stage.settings, options.vllm, f"{section}.engine"
    if options.engine == "layerwise" and strategy_of(settings.model, stage.layout)[0] != "fsdp":
        yield stage.fault(key, "is for weights that FSDP shards", "Remove it", options.engine)
    if options.sets_vllm and options.engine not in ("auto", "vllm"):
        yield stage.fault(key, f"would ignore {section}.vllm", "Remove one of them", options.engine)
    elif options.needs_vllm and (obstacle := obstacle_to_vllm(settings)):
        cure = f"Remove that, or sample with transformers and no {section}.vllm"
        yield stage.fault(key, f"vLLM cannot sample, since {obstacle}", cure, options.engine)
    for name, value in vllm.args.items():
        if name in _OUR_ARGUMENTS:
            cure = _OUR_ARGUMENTS[name].format(section)
            yield stage.fault(f"{section}.vllm.args.{name}", "the launcher sets this", cure, value)
    if vllm.nodes and settings.launcher != "torchrun":
        yield stage.fault("launcher", f"{section}.vllm.nodes needs torchrun", "Remove it", settings.launcher)
    if (degree := vllm.tensor_parallel_degree) and degree not in (working := _degrees(stage)):
        problem = "must divide both a node's GPUs and the model's attention heads"
        cure = f"Use {' or '.join(map(str, working))}"
        yield stage.fault(f"{section}.vllm.tensor_parallel_degree", problem, cure, degree)
    if vllm.nodes and stage.context.checks_memory:
        yield from _check_room(stage, section, options)


def _check_room(stage: Training, section: str, options: Sampling) -> Iterable[Fault]:
    """Refuses a copy that its own nodes cannot hold. Beside the trainer, the stage's estimate counts it."""
    model, instance = stage.model_config.read_if_known(), stage.context.instance
    if not (model and stage.on_gpu and instance.device_memory_mib) or stage.fit.caveat:
        return
    needed = model.parameters * stage.load(model).precision * (share := share_of_copy(stage, options))
    if needed >= (usable := VLLM_MEMORY_SHARE * instance.device_memory_mib * 2**20):
        problem = (
            f"vLLM's copy of the policy needs {format_bytes(round(needed))} on each of "
            f"{counted(round(1 / share), 'GPU')}, and may take {format_bytes(round(usable))}"
        )
        cure = f"Use larger GPUs, or remove {section}.vllm.* to sample with transformers"
        if 1 / share < (most := _degrees(stage)[-1]):
            cure = f"Raise {section}.vllm.tensor_parallel_degree, up to {most}"
        yield stage.fault(f"{section}.vllm.nodes", problem, cure, options.vllm.nodes)


def _degrees(stage: Training) -> list[int]:
    config = stage.model_config.fields or {}
    heads = (config.get("text_config") or config).get("num_attention_heads") or 0
    gpus = stage.layout.processes_per_node if stage.on_gpu else 1
    return [degree for degree in divisors(gpus) if heads % degree == 0]


def share_of_copy(stage: Training, options: Sampling) -> float:
    """Returns the least share of vLLM's copy of the policy that a GPU holds, or 0 unless vLLM is asked for."""
    if not options.needs_vllm:
        return 0.0
    return 1 / (options.vllm.tensor_parallel_degree or _degrees(stage)[-1])


def with_engine(job: Job, stage: Training, section: str, options: Sampling) -> Job:
    vllm = options.vllm
    if not options.needs_vllm:
        if options.engine != "auto" or not stage.on_gpu or obstacle_to_vllm(stage.settings):
            return job
        note = (
            "vLLM samples if the job's Python has it, and transformers, more slowly, if not. "
            f"{stage.context.key}.{section}.vllm.python names a Python that has it."
        )
        return replace(job, notes=(*job.notes, note))
    where = f"on {counted(vllm.nodes, 'node')} of its own" if vllm.nodes else "beside the trainer"
    job = replace(job, notes=(*job.notes, f"vLLM samples {where}."))
    if not vllm.python:
        job = replace(job, packages=(*job.packages, "vllm"))
    if not vllm.nodes:
        return job
    _, *arguments = (str(job.nodes) if word == Variable("NNODES") else word for word in job.command)
    command = commands.python((*commands.workload("vllm_engine.own_nodes"), str(job.nodes), *arguments))
    return replace(job, nodes=job.nodes + vllm.nodes, command=command)
