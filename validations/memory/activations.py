"""Counts the bytes a token that autograd keeps of a block, and those that the backward pass needs on top."""

from validations.memory.architecture import Block, Experts, Sublayer
from validations.memory.load import Load

# TRL computes log-probabilities a tile of the logits at a time: in one kernel on a GPU, else in fp32 steps.
_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32768
_CHUNK_LOGITS, _CHUNK_ALIGNMENT = 2**27, 64


def targets_in_a_chunk(vocabulary: int) -> int:
    """Returns for how many targets the chunked loss holds logits at a time."""
    return max(1, _CHUNK_LOGITS // vocabulary // _CHUNK_ALIGNMENT) * _CHUNK_ALIGNMENT


def kept(load: Load, block: Block) -> float:
    model = load.model
    whole = block.norms * _norm(load, model.hidden) + _norm(load, block.head_norms)
    split = sum(_sublayer(load, sublayer) for sublayer in block.sublayers)
    if block.experts:
        split += _experts(load, block.experts)
    if model.residual_dropout:
        whole += len(block.sublayers) * model.hidden * (1 if load.on_gpu else load.precision)
    return whole + split / load.tensor_degree


def kept_selectively(load: Load, block: Block) -> float:
    """Returns the bytes a token of a block's input and of the results of its products and attention."""
    whole = sum(sublayer.linears[-1].outputs for sublayer in block.sublayers)
    split = sum(linear.outputs for linear in block.linears) - whole
    split += sum(sublayer.linears[-1].inputs for sublayer in block.sublayers if sublayer.heads)
    values = whole + split / load.tensor_degree
    if adapter := load.adapter:
        values += adapter.rank * sum(map(adapter.adapts, block.linears))
    experts = block.experts
    routed = experts.computed * (2 * experts.width + experts.inputs) if experts else 0
    return load.precision * values + load.stream_precision * (load.model.hidden + routed)


def working(load: Load, block: Block) -> float:
    """Returns the bytes a token of the gradients in flight, at the widest point of the block."""
    widest = max(linear.outputs for linear in block.linears)
    if block.experts:
        widest = max(widest, 2 * block.experts.computed * block.experts.width)
    heads = max(sublayer.heads for sublayer in block.sublayers)
    has_scores = _keeps_scores(load) or _is_unfused_latent(load, block.sublayers[0])
    scores = 2 * _softmax_bytes(load) * heads * load.width * has_scores
    # A recurrence's gradients take about a quarter of the room of what it keeps.
    recurring = max(one.recurrence.kept_mixed if one.recurrence else 0 for one in block.sublayers)
    return max(2 * load.precision * widest, scores, recurring) / load.tensor_degree + 8 * load.model.hidden


def logits(load: Load) -> float:
    """Returns the bytes for the whole pass. Cross-entropy holds three fp32 copies as its backward pass starts."""
    model = load.model
    if load.objective == "rm":
        return 0
    if load.objective in ("dpo", "grpo"):
        tile = min(load.tokens, _TILE_TOKENS) * min(model.vocabulary, _TILE_VOCABULARY)
        return tile * (load.precision + (0 if load.on_gpu else 29)) + 4 * load.tokens * model.hidden
    if load.objective == "ppo" and load.sampler:
        return 16 * load.rows * load.sampler.new_tokens * model.vocabulary
    if load.chunked_loss:
        chunk = min(load.tokens, targets_in_a_chunk(model.vocabulary)) * model.vocabulary
        return (12 + 4 * model.caps_logits) * chunk + 3 * load.stream_precision * load.tokens * model.hidden
    return (12 + load.precision * model.caps_logits) * load.tokens * model.vocabulary


def _norm(load: Load, width: int) -> float:
    """Returns what a norm keeps: its input, and the normalised values for the gradient of its weight."""
    if load.model.norm == "layer":
        return load.stream_precision * width
    normalised = 4 if load.model.norm == "gemma" else load.stream_precision
    return (4 + normalised * (load.adapter is None)) * width


def _softmax_bytes(load: Load) -> int:
    return load.precision if load.model.model_type == "gpt_oss" else 4


def _keeps_scores(load: Load) -> bool:
    is_fused = load.attention != "eager" if load.attention else not load.model.eager_scores
    # The fused kernel for CPUs has no dropout.
    return not is_fused or (load.model.attention_dropout and not load.on_gpu)


def _is_unfused_latent(load: Load, sublayer: Sublayer) -> bool:
    """The fused kernel for CPUs takes no queries that are wider than the values, and the other works in fp32."""
    return not load.on_gpu and sublayer.queries not in (0, sublayer.linears[-1].inputs)


def _sublayer(load: Load, sublayer: Sublayer) -> float:
    size, adapter = load.precision, load.adapter
    *first, last = sublayer.linears
    total = size * sublayer.kept
    if recurrence := sublayer.recurrence:
        total += 4 * (recurrence.kept if size == 4 else recurrence.kept_mixed)
    if adapter is None:
        # Autocast copies the input for each layer that reads it.
        inputs = [linear.inputs for linear in first]
        total += size * sum(inputs if load.casts_weights else set(inputs))
        total += size * last.inputs * (not sublayer.heads)
    elif adapted := [linear for linear in sublayer.linears if adapter.adapts(linear)]:
        total += size * adapter.rank * len(adapted)
        if load.strategy == "ddp" or adapter.drops:
            # PEFT casts the input to the adapter's fp32, and autocast back.
            total += (size + adapter.drops) * sum(linear.inputs for linear in adapted)
        else:
            total += size * first[0].inputs * (adapted[0] is not last)
            total += size * last.inputs * (adapted[-1] is last and not sublayer.heads)
        total += 3 * size * sum(linear.outputs for linear in adapted) * (adapter.method == "dora")
    return total + (_attention(load, sublayer) if sublayer.heads else 0)


def _attention(load: Load, sublayer: Sublayer) -> float:
    """Returns what attention keeps. Under a mask, keys and values are repeated for every head."""
    size, model, heads, width = load.precision, load.model, sublayer.heads, sublayer.attended / 2
    # Latent attention expands what it caches for every head.
    keys = sublayer.attended if sublayer.queries else sublayer.cached or model.cached
    if not _keeps_scores(load):
        if _is_unfused_latent(load, sublayer):
            return 4 * (sublayer.queries + sublayer.attended + heads * load.width)
        if load.context_degree > 1:
            return size * (3 * width + load.context_degree * keys)
        if load.skips_documents:
            return size * (2 * width + keys)
        masks = heads if model.has_encoder else "flash" not in (load.attention or "")
        return size * (4 * width + masks * load.width)
    if model.eager_scores or load.attention == "eager":
        each = _softmax_bytes(load) + size * (
            max(model.eager_scores, 1) - (size == _softmax_bytes(load)) + 2 * model.attention_dropout
        )
        return 4 * size * width + each * heads * load.width
    return (12 + size) * width + 12 * heads * load.width


def _experts(load: Load, experts: Experts) -> float:
    trains = load.adapter is None
    routed = (1 + trains) * experts.inputs + (experts.kept + trains) * experts.width
    # A rank also keeps the results that come back from the others, to weigh them.
    routed += experts.inputs * (load.expert_degree > 1)
    return load.stream_precision * (experts.computed * routed + load.model.hidden * trains)
