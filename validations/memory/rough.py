"""Sizes a model whose type has no reader: as a plain transformer, by the usual names of its config's fields."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from validations.memory.architecture import Architecture, Block, Experts, Sublayer
from validations.memory.readers import layers
from validations.memory.readers.config import Config, UnknownArchitectureError
from validations.model_config import TEXT

_NAMES = {
    "hidden": "hidden_size d_model n_embd n_embed emb_dim embed_dim model_dim dim width",
    "layers": "num_hidden_layers decoder_layers n_layer n_layers num_layers num_blocks depth",
    "encoder layers": "encoder_layers num_encoder_layers num_layers",
    "heads": "num_attention_heads decoder_attention_heads attention_heads n_head n_heads num_heads",
    "key heads": "num_key_value_heads num_kv_heads n_kv_heads",
    "head": "head_dim d_kv kv_channels v_head_dim",
    "inner": "intermediate_size decoder_ffn_dim ffn_dim ffn_hidden_size n_inner d_ff dff",
    "experts": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "active": "num_experts_per_tok top_k_experts moe_topk moe_top_k moe_k top_k",
    "expert": "moe_intermediate_size expert_ffn_hidden_size expert_intermediate_size",
    "shared": "n_shared_experts num_shared_experts moe_num_shared_experts",
    "dense layers": "first_k_dense_replace num_dense_layers",
    "latent": "kv_lora_rank",
    "query latent": "q_lora_rank",
    "state": "state_size ssm_state_size d_state",
    "vocabulary": "vocab_size padded_vocab_size",
    "positions": "max_position_embeddings n_positions",
}
_LANGUAGE_PARTS = (TEXT, "language_config", "llm_config", "decoder")
_LISTS_OF_LAYERS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
_GATES = ("silu", "swish", "swiglu", "geglu", "gelu_pytorch_tanh")
_USUAL_VOCABULARY = 32000
_USUAL_HEAD = 128


def rough_architecture(config: Mapping[str, Any], stored: int | None = None) -> Architecture:
    """Guesses the blocks, and scales them to the number of `stored` parameters if that is known."""
    language = next(
        (config[name] for name in _LANGUAGE_PARTS if isinstance(config.get(name), Mapping)), config
    )
    sizes = _sizes(language)
    if not {"hidden", "layers"} <= sizes.keys():
        if not stored:
            raise UnknownArchitectureError("neither the usual fields nor stored weights give its size")
        # A block has 12 squares of the width, and models tend to have a block for each head.
        hidden = sizes.get("hidden") or max(1, round((stored * _USUAL_HEAD / 12) ** (1 / 3)))
        sizes = {"layers": max(1, stored // (12 * hidden**2)), **sizes, "hidden": hidden}
    has_encoder = bool(config.get("is_encoder_decoder"))
    kind, basis = config.get("model_type"), "the number of its stored weights" if stored else "its config"
    towers = (part for name, part in config.items() if name in ("vision_config", "audio_config"))
    model = Architecture(
        str(kind),
        sizes.get("vocabulary", _USUAL_VOCABULARY),
        sizes["hidden"],
        _blocks(sizes, is_gated=_is_gated(language), has_encoder=has_encoder),
        # Older releases of transformers left the field out where it was true.
        tied=bool(config.get("tie_word_embeddings", language.get("tie_word_embeddings", True))),
        other=sizes["hidden"],
        positions=sizes.get("positions"),
        has_encoder=has_encoder,
        # Nothing says that its attention can skip across documents.
        makes_masks=True,
        towers=sum(_tower(_sizes(part)) for part in towers if isinstance(part, Mapping)),
        rough=f"the estimate has no formula for this {kind or 'unnamed'} model, and goes by {basis}",
    )
    return _scaled(model, stored) if stored else model


def _sizes(fields: Mapping[str, Any]) -> dict[str, int]:
    found = {}
    for meaning, names in _NAMES.items():
        for name in filter(fields.get, names.split()):
            try:
                found[meaning] = Config(fields).size(name)
                break
            except UnknownArchitectureError:
                continue
    listed = next(filter(None, map(fields.get, _LISTS_OF_LAYERS)), None)
    if isinstance(listed, str | list):
        found.setdefault("layers", len(listed))
    if False in map(fields.get, ("is_moe", "enable_moe_block")):
        found.pop("experts", None)
    return found


def _is_gated(fields: Mapping[str, Any]) -> bool:
    names = ("hidden_act", "hidden_activation", "activation_function", "activation", "feed_forward_proj")
    function = str(next(filter(None, map(fields.get, names)), "silu" if "rms_norm_eps" in fields else ""))
    return function in _GATES or function.startswith("gated")


def _tower(sizes: Mapping[str, int]) -> int:
    hidden = sizes.get("hidden", 0)
    return sizes.get("layers", 0) * hidden * (4 * hidden + 2 * sizes.get("inner", 4 * hidden))


def _attention(sizes: Mapping[str, int]) -> Sublayer:
    hidden = sizes["hidden"]
    heads = sizes.get("heads", max(1, hidden // _USUAL_HEAD))
    head = sizes.get("head", max(1, hidden // heads))
    if "latent" not in sizes:
        return layers.attention(hidden, heads, sizes.get("key heads", heads), head)
    # Projections through a latent are about as large as if they started from it.
    plain = layers.attention(hidden, heads, heads, max(head, _USUAL_HEAD))
    ranks = (sizes.get("query latent", hidden), sizes["latent"], sizes["latent"], plain.linears[-1].inputs)
    linears = (replace(linear, inputs=rank) for linear, rank in zip(plain.linears, ranks, strict=True))
    return replace(plain, linears=tuple(linears))


def _blocks(sizes: Mapping[str, int], *, is_gated: bool, has_encoder: bool) -> tuple[Block, ...]:
    hidden, count = sizes["hidden"], sizes["layers"]

    def network(inner: int) -> Sublayer:
        if is_gated:
            return layers.gated_network(hidden, inner)
        return Sublayer(layers.pair("up_proj", "down_proj", hidden, inner, inner, False), kept=inner)

    def block(repeats: int, *sublayers: Sublayer, experts: Experts | None = None) -> Block:
        return Block(repeats, sublayers, 2, 2 * hidden, experts)

    inner = sizes.get("inner", hidden * 8 // 3 if is_gated else 4 * hidden)
    if "state" in sizes and "key heads" not in sizes:
        # A block of a state-space model has the three matrices of a gated network, and nothing else of weight.
        return (block(count, layers.gated_network(hidden, sizes.get("inner", 2 * hidden))),)
    attention = _attention(sizes)
    if has_encoder:
        encoder = block(sizes.get("encoder layers", count), attention, network(inner))
        return encoder, block(count, attention, attention, network(inner))
    if sizes.get("experts", 1) == 1:
        return (block(count, attention, network(inner)),)
    width, dense = sizes.get("expert", inner), min(sizes.get("dense layers", 0), count)
    experts = layers.gated_experts(
        hidden, sizes["experts"], min(sizes.get("active", 2), sizes["experts"]), width
    )
    shared = [network(width * sizes["shared"])] if "shared" in sizes else []
    both = block(dense, attention, network(inner)), block(count - dense, attention, *shared, experts=experts)
    return tuple(one for one in both if one.repeats)


def _scaled(model: Architecture, parameters: int) -> Architecture:
    """Widens or narrows every layer of the blocks alike, until the model has that many parameters."""
    if parameters <= model.outside_blocks + model.towers:
        model = replace(model, towers=0, tied=True, vocabulary=max(1, parameters // model.hidden // 2))
    in_blocks = model.language_parameters - model.outside_blocks
    factor = max(0, parameters - model.outside_blocks - model.towers) / in_blocks

    def sublayer(one: Sublayer) -> Sublayer:
        *first, last = one.linears
        first = [replace(linear, outputs=int(factor * linear.outputs)) for linear in first]
        return replace(
            one, linears=(*first, replace(last, inputs=int(factor * last.inputs))), kept=factor * one.kept
        )

    blocks = tuple(
        replace(
            block,
            sublayers=tuple(map(sublayer, block.sublayers)),
            other=int(factor * block.other),
            experts=block.experts and replace(block.experts, size=int(factor * block.experts.size)),
        )
        for block in model.blocks
    )
    return replace(
        model, blocks=blocks, other=model.other + parameters - replace(model, blocks=blocks).parameters
    )
