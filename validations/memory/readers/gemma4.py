"""Reads Gemma 4's language model, whose blocks differ in their heads and in whether they make keys of their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from validations.memory.architecture import Architecture, Block, Linear, Sublayer
from validations.memory.readers import layers
from validations.memory.readers.config import Config, model_of, repeated


class _Layer(NamedTuple):
    is_full: bool
    reuses_keys: bool
    head_dim: int
    key_heads: int


def _layers(config: Config) -> list[_Layer]:
    """Published configs give the heads of full attention in global fields, and saved ones layer by layer."""
    is_full = [*config.has_full_attention(6)[:-1], True]
    first_to_reuse = len(is_full) - config.count("num_kv_shared_layers")
    listed = config.fields.get("per_layer_config")
    if isinstance(listed, Mapping):
        changes = {int(key): one for key, one in listed.items() if str(key).isdecimal()}
    else:
        key_heads = config.flag("attention_k_eq_v") and config.count("num_global_key_value_heads")
        of_full = {"head_dim": config.size("global_head_dim", default=512), "num_key_value_heads": key_heads}
        changes = {layer: of_full for layer in config.layers if is_full[layer]}
    head_dim, key_heads = config.size("head_dim", default=256), config.size("num_key_value_heads", default=4)
    found = []
    for layer in config.layers:
        own = Config(changes[layer] if isinstance(changes.get(layer), Mapping) else {})
        sizes = own.count("head_dim") or head_dim, own.count("num_key_value_heads") or key_heads
        found.append(_Layer(is_full[layer], layer >= first_to_reuse, *sizes))
    return found


def _attention(config: Config, hidden: int, layer: _Layer) -> Sublayer:
    heads, bias = config.size("num_attention_heads"), config.flag("attention_bias")
    whole = layers.attention(hidden, heads, layer.key_heads, layer.head_dim, bias=bias, last_bias=bias)
    queries, keys, values, last = whole.linears
    if layer.reuses_keys:
        return replace(whole, linears=(queries, last), cached=0)
    if layer.is_full:
        own = (keys,) if config.flag("attention_k_eq_v") else (keys, values)
        return replace(whole, linears=(queries, *own, last))
    return replace(whole, window=config.size("sliding_window", default=512))


def _block(config: Config, hidden: int, layer: _Layer) -> Block:
    attention = _attention(config, hidden, layer)
    is_doubled = layer.reuses_keys and config.flag("use_double_wide_mlp")
    sublayers = [attention, layers.gated_network(hidden, config.size("intermediate_size") * (1 + is_doubled))]
    norms, experts = 4, None
    if width := config.count("hidden_size_per_layer_input"):
        linears = layers.pair("per_layer_input_gate", "per_layer_projection", hidden, width, width, False)
        sublayers.append(Sublayer(linears, kept=2 * width))
        norms += 1
    if config.flag("enable_moe_block"):
        sizes = map(config.size, ("num_experts", "top_k_experts", "moe_intermediate_size"))
        experts = layers.gated_experts(hidden, *sizes)
        # The router has a norm too, and a scale for each expert.
        experts, norms = replace(experts, size=experts.size + experts.count), norms + 4
    other = norms * hidden + layer.head_dim * (1 if layer.reuses_keys else 2)
    normalised = attention.linears[0].outputs + attention.cached
    return Block(1, tuple(sublayers), norms, other, experts, head_norms=normalised)


def gemma4(config: Config) -> Architecture:
    config = config.over(hidden_size_per_layer_input=256, vocab_size_per_layer_input=262144)
    hidden, kinds = config.size("hidden_size"), _layers(config)
    blocks = repeated({kind: _block(config, hidden, kind) for kind in set(kinds)}, kinds)
    caps = config.flag("final_logit_softcapping")
    model = model_of(config, hidden, *blocks, tied=True, other=hidden, norm="gemma", caps_logits=caps)
    if not (width := config.count("hidden_size_per_layer_input")):
        return model
    projection = Linear("per_layer_model_projection", hidden, len(kinds) * width)
    table = config.size("vocab_size_per_layer_input") * projection.outputs
    return replace(model, other=hidden + width, per_layer_embedding=table, per_layer_projection=projection)
