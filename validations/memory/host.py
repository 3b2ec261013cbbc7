"""Estimates what a stage needs of a node besides its accelerators. Every assumption about the workloads is here."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from validations.memory.architecture import Architecture
from validations.memory.estimate import Estimate
from validations.memory.load import Load

GIB = 2**30

_PROCESS_BYTES = {True: 2 * GIB, False: GIB // 2}
"""The interpreter and its libraries take this much, with a GPU and without."""
_NODE_WRITES = GIB // 2
_DISK_WRITES = 4 * GIB
"""One node writes that many bytes a second, and all nodes together at most this many."""
_KEPT_IN_MEMORY = GIB
"""Conversion and export keep this much of the weights in memory, and the rest in files."""
_STEP_SECONDS = 60
_CHECKPOINTS_IF_ALL_ARE_KEPT = 10


@dataclass(frozen=True)
class HostNeed:
    """Describes the busiest node of a stage. Sizes are in bytes, and memory is listed by what holds it."""

    parameters: int
    certain: dict[str, int]
    """The stage cannot run without this memory."""
    likely: dict[str, int] = field(default_factory=dict)
    """It may do with less of this: the system can drop mapped files, and examples can be short."""
    staged: int = 0
    """A checkpoint is copied to this much memory where twice as much is free, and else written directly."""
    disk: int = 0
    stop_seconds: int = 0
    """The stage takes this long from a warning to a sealed checkpoint."""
    trains_on_cpus: bool = False
    """If true, the estimate of the device covers this memory too."""


def of_training(load: Load, step: Estimate, nodes: int, processes: int, kept: int) -> HostNeed:
    """Describes a node with that many `processes`. The stage keeps `kept` checkpoints, or all if it is negative."""
    model, ranks = load.model, load.ranks * load.tensor_degree
    share = step.checkpoint_bytes // ranks * min(processes, ranks)
    certain = {"processes": processes * _PROCESS_BYTES[load.on_gpu]}
    likely = {}
    is_sharded = load.strategy == "fsdp" or load.tensor_degree > 1 or load.zero_stage == 3
    is_quantised = load.adapter is not None and load.adapter.method.startswith("qlora")
    if is_sharded or is_quantised:
        certain["tensors in transit"] = processes * 2 * 4 * _largest_tensor(model)
        is_plain = load.strategy == "fsdp" and load.tensor_degree == load.expert_degree == 1
        if is_plain and load.on_gpu and (built := _built_bytes(load)):
            certain["built weights"] = processes * built // load.shard_degree
    elif load.on_gpu and (load.adapter or load.zero_stage):
        # These weights keep their stored type, so they stay mapped from their files.
        likely["whole models"] = processes * load.precision * model.parameters
    elif load.on_gpu:
        certain["whole models"] = processes * 4 * model.parameters
    if load.zero_stage:
        # A checkpoint's tensors pass through the host, and one rank gathers what goes to output/.
        certain["gathered state"] = max(share * bool(kept), load.precision * step.trained_parameters)
    if not load.on_gpu:
        certain["model states"] = processes * step.model_states
        likely["the step"] = processes * max(0, step.total - step.model_states)
    elif load.sampler:
        reward = load.sampler.reward_model
        loaded = max(reward.parameters if reward else 0, model.parameters * load.sampler.is_detached)
        # A sleeping vLLM keeps an adapter's base here.
        asleep = round(model.parameters * load.sampler.share_of_copy) if load.adapter else 0
        likely["further models"] = processes * load.precision * max(loaded, asleep)
    # An old checkpoint goes only once the next is whole.
    on_disk = _CHECKPOINTS_IF_ALL_ARE_KEPT if kept < 0 else max(kept, 1) + 1
    disk = 4 * (model.parameters + step.trained_parameters) + on_disk * step.checkpoint_bytes
    seconds = stop_seconds(step.checkpoint_bytes, nodes)
    return HostNeed(model.parameters, certain, likely, share * bool(kept), disk, seconds, not load.on_gpu)


def stop_seconds(checkpoint_bytes: int, nodes: int) -> int:
    """Allows for the step, for a checkpoint that is still being written, and for the last one."""
    writing = checkpoint_bytes / min(nodes * _NODE_WRITES, _DISK_WRITES)
    return 60 * math.ceil((_STEP_SECONDS + 2 * writing) / 60)


def of_evaluation(model: Architecture, precision: int, step: Estimate, *, on_gpu: bool) -> HostNeed:
    """The model is mapped on the host, and then moved to any GPUs. The disk may hold its base too."""
    likely = {"whole models": precision * model.parameters}
    if not on_gpu:
        likely["the step"] = step.total - step.model_states
    return HostNeed(
        model.parameters, {"processes": _PROCESS_BYTES[on_gpu]}, likely, disk=2 * 4 * model.parameters
    )


def of_rewriting(model: Architecture, formats: Collection[str], *, runs_programs: bool = False) -> HostNeed:
    """Describes conversion or export. If it `runs_programs` of llama.cpp, they leave two more files on the way."""
    whole, certain, likely = 4 * model.parameters, {"processes": _PROCESS_BYTES[False]}, {}
    block = max(block.size for block in model.blocks)
    certain["tensors in transit"] = min(whole, _KEPT_IN_MEMORY + 4 * (2 * block + model.outside_blocks))
    if "onnx" in formats:
        # ONNX Runtime maps the weights, but may copy some as it simplifies the graph.
        likely["ONNX Runtime's check"] = whole
    return HostNeed(model.parameters, certain, likely, disk=whole * (1 + len(formats) + 2 * runs_programs))


def _built_bytes(load: Load) -> int:
    """Counts joined experts, as stored in 16 bits, and packed values. Plain FSDP keeps them until all are read."""
    is_packed = load.adapter is not None and load.adapter.method == "qlora_4bit"
    return sum(
        block.repeats
        * (2 * (block.experts.size if block.experts else 0) + is_packed * block.linear_size // 2)
        for block in load.model.blocks
    )


def _largest_tensor(model: Architecture) -> int:
    # The experts of a block share two tensors, and the larger has two of their three matrices.
    experts = (2 * block.experts.size // 3 for block in model.blocks if block.experts)
    return max(
        model.embedding, model.per_layer_embedding, *(linear.size for _, linear in model.linears()), *experts
    )
