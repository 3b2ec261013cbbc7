"""Estimates the peak memory of a training step on one device, as the largest of the moments where it can lie."""

from dataclasses import dataclass, replace

from validations.memory import activations
from validations.memory.architecture import Architecture
from validations.memory.load import Load, Sampler

PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers", "further_models")

_Moment = dict[str, float]

# These are the bytes of a value, and its share of the scales: one for every 64 values, itself quantised.
_QUANTISED_BYTES = {"qlora_4bit": (0.5, 1 / 64 + 4 / 64 / 256), "qlora_8bit": (1.0, 0.0)}
_MOMENT_BYTES = {"8bit": 2, "4bit": 1, "adafactor": 0, "sgd": 0, "lion": 4, "rmsprop": 4, "adagrad": 4}


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trained_parameters: int
    parts: dict[str, int]
    """Holds the bytes at the peak, by the names in PARTS."""
    model_states: int
    """Counts the bytes of weights, gradients and optimiser, which no batch size changes."""
    checkpoint_bytes: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def model_states(load: Load, trained: float) -> tuple[float, float, float]:
    """Returns the bytes of the weights, the gradients and the optimiser for that many trained parameters."""
    moments, stage = _moment_bytes(load.optimizer), load.zero_stage
    if stage:
        shares = [trained / (load.ranks if stage >= first else 1) for first in (3, 2, 1)]
        master = 4 * (load.precision < 4)
        return load.precision * shares[0], load.precision * shares[1], (master + moments) * shares[2]
    share = trained / load.shard_degree
    return 4 * share, 4 * share, moments * share


def estimate(load: Load) -> Estimate:
    model = load.model
    whole = model.language_parameters + model.embedding * model.stored_head
    trained = load.adapter.parameters(model) if load.adapter else whole
    weights, gradients, optimizer = model_states(load, trained / load.tensor_degree)
    if load.adapter:
        weights += _frozen(load, whole + model.towers) / load.tensor_degree
    else:
        weights += model_states(load, model.towers)[0]
    # DDP copies the gradients into buckets of its own.
    buckets = gradients * (load.strategy == "ddp" and load.ranks > 1)
    resident = {"weights": weights, "optimizer": optimizer, "buffers": buckets}
    if load.objective == "ppo":
        resident["further_models"] = weights + optimizer + buckets  # the critic
    sampling = _sampling(load, load.sampler, resident) if load.sampler else {}
    if not (load.sampler and load.sampler.is_detached):
        resident = _added(resident, {"further_models": _reference_and_reward(load)})
    moments = [_added(resident, moment) for moment in _moments(load, gradients)]
    peak = max(*moments, sampling, key=lambda moment: sum(moment.values()))
    saved = trained * (4 + _moment_bytes(load.optimizer)) * (2 if load.objective == "ppo" else 1)
    saved += 0 if load.adapter else 4 * model.towers
    return Estimate(
        model.parameters,
        trained if load.adapter else model.language_parameters,
        {part: round(peak.get(part, 0)) for part in PARTS},
        round(weights + gradients + optimizer),
        saved,
    )


def _moment_bytes(optimizer: str) -> int:
    return next((size for word, size in _MOMENT_BYTES.items() if word in optimizer), 8)


def _added(first: _Moment, second: _Moment) -> _Moment:
    return first | {part: first.get(part, 0) + size for part, size in second.items()}


def _frozen(load: Load, parameters: int) -> float:
    """Returns the bytes of the frozen model beneath an adapter."""
    if load.adapter and load.adapter.method in _QUANTISED_BYTES:
        values, scales = _QUANTISED_BYTES[load.adapter.method]
        linear = sum(block.repeats * block.linear_size for block in load.model.blocks)
        # Every rank keeps all the scales.
        return (values * linear + load.precision * (parameters - linear)) / _weight_shards(
            load
        ) + scales * linear
    return load.precision * parameters / _weight_shards(load)


def _gathered_layer(load: Load) -> float:
    """Returns the size of the largest block as a rank computes with it, in values of the arithmetic's precision."""
    packed = load.adapter and load.strategy == "fsdp" and _QUANTISED_BYTES.get(load.adapter.method)
    sizes = (
        block.size
        - (block.experts.size * (1 - 1 / load.expert_degree) if block.experts else 0)
        - (block.linear_size * (1 - packed[0] / load.precision) if packed else 0)
        for block in load.model.blocks
    )
    return max(sizes) / load.tensor_degree


def _weight_shards(load: Load) -> int:
    return load.ranks if load.zero_stage == 3 else load.shard_degree


def _reference_and_reward(load: Load) -> float:
    """Returns the bytes of both models. Where it can, a model with its adapter off is its own reference."""
    total = 0.0
    if load.has_reference and (load.adapter is None or load.strategy == "fsdp"):
        total += _frozen(load, load.model.parameters)
        # Without a backward pass, FSDP leaves the embedding and the head gathered.
        total += load.precision * load.model.outside_blocks * (load.strategy == "fsdp")
    if load.sampler and (reward := load.sampler.reward_model):
        total += load.precision * (reward.parameters - reward.embedding * (not reward.tied))
    return total


def _moments(load: Load, gradients: float) -> list[_Moment]:
    model, size, tokens = load.model, load.precision, load.tokens
    trains = load.adapter is None
    layer = _gathered_layer(load)
    outside, head = model.outside_blocks, model.embedding * (load.objective != "rm")
    kept = [activations.kept(load, block) for block in model.blocks]
    stream = tokens * model.hidden * load.stream_precision
    if load.checkpointing:
        held: float = model.layers * stream
    elif load.selective:
        held = tokens * sum(
            block.repeats * activations.kept_selectively(load, block) for block in model.blocks
        )
    else:
        held = tokens * sum(block.repeats * each for block, each in zip(model.blocks, kept, strict=True))
    one_block = tokens * max(kept)
    working = tokens * max(activations.working(load, block) for block in model.blocks)
    # A block's gradients arrive as its activations go.
    working -= min(size * layer * trains, one_block + working) / 2 * (load.strategy == "fsdp")
    earlier = gradients * (load.accumulates or load.objective == "ppo")

    casts = size * sum(block.repeats * block.linear_size for block in model.blocks) * load.casts_weights
    recomputes = load.checkpointing or load.selective
    casts_held = 0 if recomputes else casts
    gathered, in_layer, at_end = _sharding_buffers(load, layer, outside)
    if load.adapter and load.adapter.method in _QUANTISED_BYTES:
        in_layer += size * max(linear.size for _, linear in model.linears())
    in_layer += size * layer * load.casts_weights
    # Where it does not yet lie in the rank's own gradients, the head's takes room of its own.
    head_gradient = head * trains * (size if gathered else 4 * (not earlier or model.tied))
    loss = {"gradients": earlier, "activations": held + 4 * stream, "logits": activations.logits(load)}
    head_cast = size * head * load.casts_weights
    if load.objective in ("dpo", "grpo"):
        head_cast = head * trains * (4 + size * (not load.casts_weights))
    # The forward pass ends, where autocast still holds its copies, and the backward pass starts.
    around_loss = [
        loss | {"logits": loss["logits"] / 2, "buffers": gathered + casts + head_cast},
        loss | {"buffers": gathered + casts_held + head_cast},
    ]
    if load.chunked_loss:
        # Within the forward pass, a chunk's logits make a gradient of the head, which joins their sum in fp32.
        summed = gathered + casts + head_cast + 4 * head * trains
        around_loss = [
            loss | {"buffers": summed},
            loss | {"logits": 0, "buffers": summed + head * trains * (size + 4 * load.casts_weights)},
        ]
    return [
        *around_loss,
        # It reaches the last blocks.
        {
            "gradients": earlier,
            "activations": held + one_block * recomputes + working,
            "buffers": gathered + casts_held + in_layer + head_gradient,
        },
        # It reaches the first block.
        {
            "gradients": gradients * (1 - (not earlier) * trains * outside / model.language_parameters),
            "activations": one_block + working,
            "buffers": gathered + in_layer + head_gradient,
        },
        # It ends at the embedding.
        {"gradients": gradients, "buffers": at_end},
        # The optimiser steps. Only Trainer's AdamW is fused, and needs no copy.
        {"gradients": gradients, "buffers": _optimizer_buffers(load, gradients)},
    ]


def _sharding_buffers(load: Load, layer: float, outside: int) -> tuple[float, float, float]:
    """Returns the bytes of tensors on their way between ranks: throughout, within a block, and at the end."""
    size, trains, model = load.precision, load.adapter is None, load.model
    if load.strategy == "fsdp":
        # A block is in use while the next arrives. Gradients are reduced in fp32, one block behind.
        arriving, leaving = 2 * size, (size + 4) * trains
        in_layer = layer * (arriving + leaving)
        if model.spaces_experts:
            between = max((block.size for block in model.blocks if not block.experts), default=0)
            in_layer -= max(0, layer - between / load.tensor_degree) * min(arriving, leaving)
        return size * outside, in_layer, outside * leaving
    if load.zero_stage >= 2:
        gathers = load.zero_stage == 3
        return (
            size * model.embedding * gathers,
            size * layer * (2 * gathers + trains),
            size * outside * trains,
        )
    return 0, 0, 4 * model.embedding * trains * (2 * model.tied or load.accumulates)


def _optimizer_buffers(load: Load, gradients: float) -> float:
    if load.zero_stage:
        share = gradients / load.precision / (1 if load.zero_stage > 1 else load.ranks)
        return 4 * share  # DeepSpeed widens its share of the gradients to fp32
    return gradients * (load.objective == "ppo" or load.optimizer == "adamw_torch")


def _sampling(load: Load, sampler: Sampler, trainer: _Moment) -> _Moment:
    """Returns the peak of sampling, where all prompts pass at once and the KV cache grows to the full width."""
    model: Architecture = load.model
    widest = max(linear.outputs for _, linear in model.linears())
    prompts = sampler.sequences * max(load.width - sampler.new_tokens, 1)
    cache = sampler.sequences * model.cache_bytes(load.width, load.stream_precision)
    moment = {
        "activations": cache + prompts * (3 * load.precision * widest + 12 * model.hidden),
        "logits": 12 * sampler.sequences * model.vocabulary,
    }
    if not sampler.is_detached:
        casts = load.precision * model.parameters * load.casts_weights
        layer = max(block.size for block in model.blocks)
        gathered = load.precision * (model.outside_blocks + 2 * layer) * (load.strategy == "fsdp")
        return _added(
            trainer, moment | {"buffers": casts + gathered, "further_models": _reference_and_reward(load)}
        )
    unsharded = replace(load, strategy="ddp", shard_degree=1)
    further_models = 0 if sampler.offloads else _reference_and_reward(unsharded)
    return moment | {"weights": load.precision * model.parameters, "further_models": further_models}
