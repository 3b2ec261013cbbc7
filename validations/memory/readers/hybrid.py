"""Reads the models that mix attention with recurrent layers: Qwen3.5's gated delta rule, and Nemotron-H's Mamba-2.

What a recurrence keeps is fitted to the tensors that autograd saves of transformers' own code in PyTorch, which works
on chunks of tokens in fp32. The kernels of other packages, which transformers uses if it finds them, are not counted.
"""

from dataclasses import replace

from validations.memory.architecture import Architecture, Block, Experts, Linear, Recurrence, Sublayer
from validations.memory.readers import layers
from validations.memory.readers.config import Config, UnknownArchitectureError, are_spaced, model_of, repeated

_DELTA_CHUNK = 64
_NEMOTRON_KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("E", "moe"), "moe"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
}


def _gated_delta_rule(config: Config, hidden: int) -> Block:
    heads, key_heads = map(config.size, ("linear_num_value_heads", "linear_num_key_heads"))
    keys, values = map(config.size, ("linear_key_head_dim", "linear_value_head_dim"))
    inner, kernel = heads * values, config.size("linear_conv_kernel_dim", default=4)
    mixed, chunk = 2 * key_heads * keys + inner, _DELTA_CHUNK
    widths = {"in_proj_qkv": mixed, "in_proj_z": inner, "in_proj_b": heads, "in_proj_a": heads}
    recurrence = Recurrence(
        state=inner * keys,
        kept=heads * (8 * keys + 6 * values + 5 * chunk + keys * values / chunk),
        kept_mixed=heads * (9 * keys + 6 * values + 5.5 * chunk + 2 * keys * values / chunk),
        products=heads * (3 * keys * values + chunk * (2.5 * keys + 1.5 * values)) + kernel * mixed,
    )
    into = (Linear(name, hidden, width) for name, width in widths.items())
    mixer = Sublayer(
        (*into, Linear("out_proj", inner, hidden)), kept=2 * (mixed + inner), recurrence=recurrence
    )
    return Block(1, (mixer,), 2, 2 * hidden + kernel * mixed + 2 * heads + values)


def _gated_attention(config: Config, hidden: int) -> Block:
    heads, key_heads = map(config.size, ("num_attention_heads", "num_key_value_heads"))
    head_dim, bias = config.size("head_dim", default=256), config.flag("attention_bias")
    plain = layers.attention(hidden, heads, key_heads, head_dim, bias=bias, last_bias=bias)
    queries, *rest = plain.linears
    with_gate = replace(queries, outputs=2 * queries.outputs)
    attention = replace(plain, linears=(with_gate, *rest), kept=2 * queries.outputs)
    return Block(1, (attention,), 2, 2 * (hidden + head_dim), head_norms=(heads + key_heads) * head_dim)


def qwen3_5(config: Config) -> Architecture:
    hidden, experts = config.size("hidden_size"), None
    if config.fields["model_type"] == "qwen3_5_moe_text":
        sizes = map(config.size, ("num_experts", "num_experts_per_tok", "moe_intermediate_size"))
        experts = layers.gated_experts(hidden, *sizes)
        shared = layers.gated_network(hidden, config.size("shared_expert_intermediate_size"))
        linears = (Linear("shared_expert_gate", hidden, 1), *shared.linears)
        network = replace(shared, linears=linears, kept=shared.kept + hidden)
    else:
        network = layers.gated_network(hidden, config.size("intermediate_size"))
    mixers = {True: _gated_attention(config, hidden), False: _gated_delta_rule(config, hidden)}
    is_full = config.has_full_attention(config.size("full_attention_interval", default=4))
    blocks = (
        replace(block, sublayers=(*block.sublayers, network), experts=experts)
        for block in repeated(mixers, is_full)
    )
    return model_of(config, hidden, *blocks, tied=False, other=hidden, norm="gemma")


def _mamba(config: Config, hidden: int) -> Block:
    heads, values, state = map(config.size, ("mamba_num_heads", "mamba_head_dim", "ssm_state_size"))
    inner, kernel = heads * values, config.size("mamba_d_conv", "conv_kernel", default=4)
    mixed = inner + 2 * state * config.size("mamba_n_groups", "n_groups", default=8)
    chunk = config.size("mamba_chunk_size", "chunk_size", default=128)
    recurrence = Recurrence(
        state=inner * state,
        kept=heads * (8 * values + 5 * state + 4 * chunk + 2 * values * state / chunk),
        kept_mixed=heads * (7 * values + 2 * state + 3 * chunk + 1.5 * values * state / chunk),
        products=heads * (2 * values * state + chunk * (values + state)) + kernel * mixed,
    )
    bias = config.flag("use_bias")
    # Mamba's kernel reads the weight of out_proj directly, so PEFT refuses to adapt it.
    linears = (
        Linear("in_proj", hidden, inner + mixed + heads, bias),
        Linear("out_proj", inner, hidden, bias, takes_adapters=False),
    )
    has_bias = config.flag("mamba_conv_bias", config.flag("use_conv_bias", True))
    mixer = Sublayer(linears, kept=2 * (mixed + inner), recurrence=recurrence)
    return Block(1, (mixer,), 1, hidden + (kernel + has_bias) * mixed + 3 * heads + inner)


def _nemotron_experts(config: Config, hidden: int) -> Block:
    """The experts have no gate, and may work on a narrower latent."""
    count, width = config.size("n_routed_experts", "num_local_experts"), config.size("moe_intermediate_size")
    latent, bias = config.count("moe_latent_size"), config.flag("mlp_bias")
    sublayers = [
        layers.squared_relu_network(hidden, config.size("moe_shared_expert_intermediate_size"), bias=bias)
    ]
    if latent:
        sublayers.append(
            Sublayer(layers.pair("fc1_latent_proj", "fc2_latent_proj", hidden, latent, latent, bias))
        )
    inputs = latent or hidden
    size = count * (2 * inputs * width + hidden)
    experts = Experts(count, config.size("num_experts_per_tok"), width, size, inputs, kept=1)
    return Block(1, tuple(sublayers), 1, hidden, experts)


def _nemotron_block(config: Config, hidden: int, kind: str) -> Block:
    if kind == "mamba":
        return _mamba(config, hidden)
    if kind == "moe":
        return _nemotron_experts(config, hidden)
    if kind == "mlp":
        only = layers.squared_relu_network(
            hidden, config.size("intermediate_size"), bias=config.flag("mlp_bias")
        )
    else:
        heads, head_dim = config.size("num_attention_heads"), config.size("head_dim", default=128)
        only = layers.attention(hidden, heads, config.size("num_key_value_heads", default=8), head_dim)
    return Block(1, (only,), 1, hidden)


def nemotron_h(config: Config) -> Architecture:
    """Each block has one sublayer. Its list of layers decides their number, whatever num_hidden_layers says."""
    names = ("layers_block_type", "layer_types", "hybrid_override_pattern")
    listed = next(filter(None, map(config.fields.get, names)), None)
    if not isinstance(listed, str | list) or not all(str(kind) in _NEMOTRON_KINDS for kind in listed):
        raise UnknownArchitectureError(f"its config has no usable {names[0]}")
    hidden, kinds = config.size("hidden_size"), [_NEMOTRON_KINDS[kind] for kind in listed]
    blocks = {kind: _nemotron_block(config, hidden, kind) for kind in set(kinds)}
    is_spaced = are_spaced([kind == "moe" for kind in kinds])
    return model_of(
        config, hidden, *repeated(blocks, kinds), tied=False, other=hidden, spaces_experts=is_spaced
    )
