"""Reads a Hugging Face config as an Architecture. Each reader mirrors that model's classes in transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from validations.memory.architecture import Architecture, Block, Experts, Linear, Sublayer

_LARGEST = 2**40
# GPT-2's and Bloom's GELU is spelled out in steps, and most of them keep their input.
_KEPT_BY_ACTIVATION = {"gelu_new": 4, "gelu_fast": 6, "relu": 0}


class UnknownArchitectureError(Exception):
    """The estimate cannot read this model's config, and the message says why."""


@dataclass(frozen=True)
class _Config:
    fields: Mapping[str, Any]

    def size(self, *names: str, default: int | None = None) -> int:
        """Returns the first of these fields that is set."""
        value = next((self.fields[name] for name in names if self.fields.get(name) is not None), default)
        if type(value) is not int or not 0 < value < _LARGEST:
            raise UnknownArchitectureError(f"its config has no usable {names[0]}")
        return value

    def flag(self, name: str, default: object = False) -> bool:
        return bool(self.fields.get(name, default))

    def activation_keeps(self, name: str, default: str) -> int:
        return _KEPT_BY_ACTIVATION.get(str(self.fields.get(name, default)), 1)


@dataclass(frozen=True)
class _LlamaLike:
    """Says how a model type differs from Llama. The sizes here are the defaults of its config."""

    tied: bool = False
    key_value_heads: int | None = None
    head_dim: int | None = None
    bias: str = "attention_bias"
    """`attention_bias` follows that field of the config. The other values are `none`, `qkv` and `all`."""
    mlp_bias: bool = False
    norms: int = 2
    head_norms: bool = False
    fused: bool = False

    def __call__(self, config: _Config) -> Architecture:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        head_dim = config.size("head_dim", default=self.head_dim or hidden // heads)
        queries = heads * head_dim
        keys = config.size("num_key_value_heads", default=self.key_value_heads or heads) * head_dim
        every_bias = config.flag(self.bias, self.bias == "all")
        bias = every_bias or self.bias == "qkv"
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        widths = {"qkv_proj": sum(widths.values())} if self.fused else widths
        into = (Linear(name, hidden, width, bias) for name, width in widths.items())
        attention = Sublayer((*into, Linear("o_proj", queries, hidden, every_bias)), heads=heads)

        inner, bias = config.size("intermediate_size"), self.mlp_bias and config.flag("mlp_bias")
        widths = {"gate_up_proj": 2 * inner} if self.fused else {"gate_proj": inner, "up_proj": inner}
        into = (Linear(name, hidden, width, bias) for name, width in widths.items())
        feed_forward = Sublayer((*into, Linear("down_proj", inner, hidden, bias)), kept=3 * inner)
        block = Block(
            config.size("num_hidden_layers"),
            (attention, feed_forward),
            self.norms,
            other=self.norms * hidden + 2 * head_dim * self.head_norms,
            head_norms=(queries + keys) * self.head_norms,
        )
        return _model(config, hidden, block, tied=self.tied, other=hidden, cached=2 * keys)


def _model(config: _Config, hidden: int, *blocks: Block, tied: bool, **more: Any) -> Architecture:
    positions = config.fields.get("max_position_embeddings") or config.fields.get("n_positions")
    return Architecture(
        config.fields["model_type"],
        config.size("vocab_size"),
        hidden,
        blocks,
        config.flag("tie_word_embeddings", tied),
        **{
            "positions": positions if type(positions) is int and positions > 0 else None,
            "attention_dropout": config.flag("attention_dropout"),
            **more,
        },
    )


def _with_experts(config: _Config, dense: Architecture, width: int, *, bias: bool = False) -> Architecture:
    count, hidden, block = config.size("num_local_experts", "num_experts"), dense.hidden, dense.blocks[0]
    each = 3 * hidden * width + hidden + bias * (2 * width + hidden + 1)
    experts = Experts(count, config.size("num_experts_per_tok"), width, count * each)
    return replace(dense, blocks=(replace(block, sublayers=block.sublayers[:1], experts=experts),))


def _mixtral(config: _Config) -> Architecture:
    dense = _LlamaLike(key_value_heads=8, bias="none")(config)
    return _with_experts(config, dense, config.size("intermediate_size"))


def _qwen3_moe(config: _Config) -> Architecture:
    if config.flag("mlp_only_layers") or config.size("decoder_sparse_step", default=1) > 1:
        raise UnknownArchitectureError("it mixes dense layers with experts")
    dense = _LlamaLike(key_value_heads=4, head_norms=True)(config)
    return _with_experts(config, dense, config.size("moe_intermediate_size"))


def _gpt_oss(config: _Config) -> Architecture:
    bias = "all" if config.flag("attention_bias", True) else "none"
    dense = _LlamaLike(key_value_heads=8, head_dim=64, bias=bias)(config)
    model = _with_experts(config, dense, config.size("intermediate_size"), bias=True)
    with_sinks = replace(model.blocks[0], other=model.blocks[0].other + config.size("num_attention_heads"))
    return replace(model, blocks=(with_sinks,), norm="gemma", eager_scores=1)


def _gemma(config: _Config) -> Architecture:
    kind = config.fields["model_type"]
    model = _LlamaLike(
        tied=True,
        key_value_heads=16 if kind == "gemma" else 4,
        head_dim=256,
        norms=2 if kind == "gemma" else 4,
        head_norms=kind == "gemma3_text",
    )(config)
    caps = config.flag("final_logit_softcapping", kind == "gemma2")
    return replace(model, norm="gemma", caps_logits=caps, eager_scores=2 * (kind == "gemma2"))


def _plain_block(
    layers: int, hidden: int, attention: Sublayer, feed_forward: Sublayer, norms: int = 2
) -> Block:
    """Returns a block with layer norms, which have a weight and a bias."""
    return Block(layers, (attention, feed_forward), norms, other=2 * norms * hidden)


def _pair(first: str, second: str, hidden: int, inner: int, back: int, bias: bool) -> tuple[Linear, Linear]:
    return Linear(first, hidden, inner, bias), Linear(second, back, hidden, bias)


def _gpt2(config: _Config) -> Architecture:
    hidden = config.size("n_embd", "hidden_size")
    inner = config.size("n_inner", default=4 * hidden)
    block = _plain_block(
        config.size("n_layer", "num_hidden_layers"),
        hidden,
        Sublayer(
            _pair("c_attn", "c_proj", hidden, 3 * hidden, hidden, True),
            heads=config.size("n_head", "num_attention_heads"),
        ),
        Sublayer(
            _pair("c_fc", "c_proj", hidden, inner, inner, True),
            kept=inner * config.activation_keeps("activation_function", "gelu_new"),
        ),
    )
    positions = config.size("n_positions", "max_position_embeddings", default=1024)
    return _model(
        config,
        hidden,
        block,
        tied=True,
        other=(positions + 2) * hidden,
        positions=positions,
        cached=2 * hidden,
        norm="layer",
        attention_dropout=config.flag("attn_pdrop", True),
        residual_dropout=config.flag("resid_pdrop", True),
    )


def _neox_like(
    config: _Config, hidden: int, heads: int, keys: int, inner: int, *, bias: bool, norms: int, tied: bool
) -> Architecture:
    block = _plain_block(
        config.size("num_hidden_layers", "n_layer"),
        hidden,
        Sublayer(_pair("query_key_value", "dense", hidden, hidden + 2 * keys, hidden, bias), heads=heads),
        Sublayer(_pair("dense_h_to_4h", "dense_4h_to_h", hidden, inner, inner, bias), kept=inner),
        norms,
    )
    return _model(config, hidden, block, tied=tied, other=2 * hidden, cached=2 * keys, norm="layer")


def _falcon(config: _Config) -> Architecture:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads", "n_head")
    is_new = config.flag("new_decoder_architecture")
    groups = 1 if config.flag("multi_query", True) else heads
    groups = config.size("num_kv_heads", default=heads) if is_new else groups
    norms = (
        config.size("num_ln_in_parallel_attn", default=1 + is_new) if config.flag("parallel_attn", 1) else 2
    )
    inner, keys = config.size("ffn_hidden_size", default=4 * hidden), groups * (hidden // heads)
    return _neox_like(config, hidden, heads, keys, inner, bias=config.flag("bias"), norms=norms, tied=True)


def _gpt_neox(config: _Config) -> Architecture:
    if not config.flag("attention_bias", True):
        raise UnknownArchitectureError("its attention has no biases")
    hidden, heads, inner = map(config.size, ("hidden_size", "num_attention_heads", "intermediate_size"))
    return _neox_like(config, hidden, heads, hidden, inner, bias=True, norms=2, tied=False)


def _bloom(config: _Config) -> Architecture:
    hidden, heads = config.size("n_embed", "hidden_size"), config.size("n_head", "num_attention_heads")
    model = _neox_like(config, hidden, heads, hidden, 4 * hidden, bias=True, norms=2, tied=True)
    return replace(model, other=4 * hidden, eager_scores=1)


def _bert(config: _Config) -> Architecture:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    projections = tuple(Linear(name, hidden, hidden, True) for name in ("query", "key", "value", "dense"))
    block = _plain_block(
        config.size("num_hidden_layers"),
        hidden,
        Sublayer(projections, heads=config.size("num_attention_heads")),
        Sublayer(_pair("dense", "dense", hidden, inner, inner, True), kept=inner),
    )
    positions = config.size("max_position_embeddings", default=512)
    embeddings = (positions + config.size("type_vocab_size", default=2) + 2) * hidden
    biases = config.size("vocab_size") * (1 if config.flag("tie_word_embeddings", True) else 2)
    return _model(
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


def _t5(config: _Config) -> Architecture:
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
    model = _model(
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


def _rwkv(config: _Config) -> Architecture:
    hidden = config.size("hidden_size")
    width = config.size("attention_hidden_size", default=hidden)
    inner = config.size("intermediate_size", default=4 * hidden)
    into = (Linear(name, hidden, width) for name in ("key", "value", "receptance"))
    # Without its own kernel the recurrence is a loop in fp32, of which every step keeps its terms.
    time_mix = Sublayer((*into, Linear("output", width, hidden)), kept=30 * width)
    channel_mix = Sublayer(
        (Linear("receptance", hidden, hidden), *_pair("key", "value", hidden, inner, inner, False)),
        kept=inner + 6 * hidden,
    )
    block = Block(config.size("num_hidden_layers"), (time_mix, channel_mix), 2, 9 * hidden + 2 * width)
    return _model(config, hidden, block, tied=False, other=4 * hidden, positions=None, norm="layer")


READERS: Mapping[str, Callable[[_Config], Architecture]] = {
    "bert": _bert,
    "bloom": _bloom,
    "falcon": _falcon,
    "gemma": _gemma,
    "gemma2": _gemma,
    "gemma3_text": _gemma,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "gpt_oss": _gpt_oss,
    "granite": _LlamaLike(mlp_bias=True),
    "llama": _LlamaLike(mlp_bias=True),
    "mistral": _LlamaLike(key_value_heads=8, bias="none"),
    "mixtral": _mixtral,
    "mt5": _t5,
    "phi3": _LlamaLike(bias="none", fused=True),
    "qwen2": _LlamaLike(key_value_heads=32, bias="qkv"),
    "qwen3": _LlamaLike(key_value_heads=32, head_dim=128, head_norms=True),
    "qwen3_moe": _qwen3_moe,
    "rwkv": _rwkv,
    "smollm3": _LlamaLike(tied=True, key_value_heads=4, mlp_bias=True),
    "t5": _t5,
}


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in READERS:
        raise UnknownArchitectureError(f"the estimate does not know the model_type {kind}")
    return READERS[kind](_Config(config))
