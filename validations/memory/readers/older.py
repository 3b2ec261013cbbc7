"""Reads the model types that came before Llama: GPT-2, GPT-NeoX and its kin, BERT, T5 and RWKV."""

from dataclasses import replace

from validations.memory.architecture import Architecture, Block, Linear, Sublayer
from validations.memory.readers.config import Config, UnknownArchitectureError, model_of
from validations.memory.readers.layers import pair


def _plain_block(
    layers: int, hidden: int, attention: Sublayer, feed_forward: Sublayer, norms: int = 2
) -> Block:
    """Returns a block with layer norms, which have a weight and a bias."""
    return Block(layers, (attention, feed_forward), norms, other=2 * norms * hidden)


def gpt2(config: Config) -> Architecture:
    hidden = config.size("n_embd", "hidden_size")
    inner = config.size("n_inner", default=4 * hidden)
    block = _plain_block(
        config.size("n_layer", "num_hidden_layers"),
        hidden,
        Sublayer(
            pair("c_attn", "c_proj", hidden, 3 * hidden, hidden, True),
            heads=config.size("n_head", "num_attention_heads"),
            cached=2 * hidden,
        ),
        Sublayer(
            pair("c_fc", "c_proj", hidden, inner, inner, True),
            kept=inner * config.activation_keeps("activation_function", "gelu_new"),
        ),
    )
    positions = config.size("n_positions", "max_position_embeddings", default=1024)
    return model_of(
        config,
        hidden,
        block,
        tied=True,
        other=(positions + 2) * hidden,
        positions=positions,
        norm="layer",
        attention_dropout=config.flag("attn_pdrop", True),
        residual_dropout=config.flag("resid_pdrop", True),
    )


def _neox_like(
    config: Config, hidden: int, heads: int, keys: int, inner: int, *, bias: bool, norms: int, tied: bool
) -> Architecture:
    block = _plain_block(
        config.size("num_hidden_layers", "n_layer"),
        hidden,
        Sublayer(
            pair("query_key_value", "dense", hidden, hidden + 2 * keys, hidden, bias),
            heads=heads,
            cached=2 * keys,
        ),
        Sublayer(pair("dense_h_to_4h", "dense_4h_to_h", hidden, inner, inner, bias), kept=inner),
        norms,
    )
    return model_of(config, hidden, block, tied=tied, other=2 * hidden, norm="layer")


def falcon(config: Config) -> Architecture:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads", "n_head")
    is_new = config.flag("new_decoder_architecture")
    groups = 1 if config.flag("multi_query", True) else heads
    groups = config.size("num_kv_heads", default=heads) if is_new else groups
    norms = (
        config.size("num_ln_in_parallel_attn", default=1 + is_new) if config.flag("parallel_attn", 1) else 2
    )
    inner, keys = config.size("ffn_hidden_size", default=4 * hidden), groups * (hidden // heads)
    return _neox_like(config, hidden, heads, keys, inner, bias=config.flag("bias"), norms=norms, tied=True)


def gpt_neox(config: Config) -> Architecture:
    if not config.flag("attention_bias", True):
        raise UnknownArchitectureError("its attention has no biases")
    hidden, heads, inner = map(config.size, ("hidden_size", "num_attention_heads", "intermediate_size"))
    return _neox_like(config, hidden, heads, hidden, inner, bias=True, norms=2, tied=False)


def bloom(config: Config) -> Architecture:
    hidden, heads = config.size("n_embed", "hidden_size"), config.size("n_head", "num_attention_heads")
    model = _neox_like(config, hidden, heads, hidden, 4 * hidden, bias=True, norms=2, tied=True)
    return replace(model, other=4 * hidden, eager_scores=1)


def bert(config: Config) -> Architecture:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    projections = tuple(Linear(name, hidden, hidden, True) for name in ("query", "key", "value", "dense"))
    block = _plain_block(
        config.size("num_hidden_layers"),
        hidden,
        Sublayer(projections, heads=config.size("num_attention_heads")),
        Sublayer(pair("dense", "dense", hidden, inner, inner, True), kept=inner),
    )
    positions = config.size("max_position_embeddings", default=512)
    embeddings = (positions + config.size("type_vocab_size", default=2) + 2) * hidden
    biases = config.size("vocab_size") * (1 if config.flag("tie_word_embeddings", True) else 2)
    return model_of(
        config,
        hidden,
        block,
        tied=True,
        other=embeddings + (hidden + 3) * hidden + biases,
        positions=positions,
        norm="layer",
        attention_dropout=config.flag("attention_probs_dropout_prob", True),
        residual_dropout=config.flag("hidden_dropout_prob", True),
    )


def t5(config: Config) -> Architecture:
    hidden, heads, inner = map(config.size, ("d_model", "num_heads", "d_ff"))
    width, layers = heads * config.size("d_kv", default=64), config.size("num_layers")
    is_mt5, drops = config.fields["model_type"] == "mt5", config.flag("dropout_rate", True)
    is_gated = str(config.fields.get("feed_forward_proj", "gated-" if is_mt5 else "")).startswith("gated-")
    attention = Sublayer(
        (*(Linear(name, hidden, width) for name in "qkv"), Linear("o", width, hidden)), heads=heads
    )
    into = (Linear(name, hidden, inner) for name in (("wi_0", "wi_1") if is_gated else ("wi",)))
    feed_forward = Sublayer(
        (*into, Linear("wo", inner, hidden)), kept=inner * ((6 if is_gated else 1) + drops)
    )
    model = model_of(
        config,
        hidden,
        Block(layers, (attention, feed_forward), 2, 2 * hidden),
        Block(
            config.size("num_decoder_layers", default=layers),
            (attention, attention, feed_forward),
            3,
            3 * hidden,
        ),
        tied=True,
        other=2 * (hidden + heads * config.size("relative_attention_num_buckets", default=32)),
        positions=None,
        attention_dropout=drops,
        residual_dropout=drops,
        has_encoder=True,
    )
    return replace(model, tied=True, stored_head=not model.tied)


def rwkv(config: Config) -> Architecture:
    hidden = config.size("hidden_size")
    width = config.size("attention_hidden_size", default=hidden)
    inner = config.size("intermediate_size", default=4 * hidden)
    into = (Linear(name, hidden, width) for name in ("key", "value", "receptance"))
    # Without its own kernel the recurrence is a loop in fp32, of which every step keeps its terms.
    time_mix = Sublayer((*into, Linear("output", width, hidden)), kept=30 * width)
    channel_mix = Sublayer(
        (Linear("receptance", hidden, hidden), *pair("key", "value", hidden, inner, inner, False)),
        kept=inner + 6 * hidden,
    )
    block = Block(config.size("num_hidden_layers"), (time_mix, channel_mix), 2, 9 * hidden + 2 * width)
    return model_of(config, hidden, block, tied=False, other=4 * hidden, positions=None, norm="layer")
