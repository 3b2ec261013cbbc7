"""Reads the decoders that have Llama's attention in every block, with or without experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from validations.memory.architecture import Architecture, Block, Linear, Sublayer
from validations.memory.readers import layers
from validations.memory.readers.config import Config, UnknownArchitectureError, are_spaced, model_of, repeated


@dataclass(frozen=True)
class LlamaLike:
    """Says how a model type differs from Llama. The sizes here are the defaults of its config."""

    tied: bool = False
    key_value_heads: int | None = None
    head_dim: int | None = None
    bias: str = "attention_bias"
    """`attention_bias` follows that field of the config. The other values are `none`, `qkv` and `all`."""
    mlp_bias: bool = False
    norms: int = 2
    head_norms: bool = False
    fused: Sequence[str] = ()
    """Each of these linear layers does the work of all but the last of a sublayer."""

    def __call__(self, config: Config) -> Architecture:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        head_dim = config.size("head_dim", default=self.head_dim or hidden // heads)
        key_heads = config.size("num_key_value_heads", default=self.key_value_heads or heads)
        every_bias = config.flag(self.bias, self.bias == "all")
        attention = layers.attention(
            hidden, heads, key_heads, head_dim, bias=every_bias or self.bias == "qkv", last_bias=every_bias
        )
        feed_forward = layers.gated_network(
            hidden, config.size("intermediate_size"), bias=self.mlp_bias and config.flag("mlp_bias")
        )
        block = Block(
            config.size("num_hidden_layers"),
            (self._fused(attention, "qkv_proj"), self._fused(feed_forward, "gate_up_proj")),
            self.norms,
            other=self.norms * hidden + 2 * head_dim * self.head_norms,
            head_norms=(heads + key_heads) * head_dim * self.head_norms,
        )
        return model_of(config, hidden, block, tied=self.tied, other=hidden)

    def _fused(self, sublayer: Sublayer, name: str) -> Sublayer:
        if name not in self.fused:
            return sublayer
        *first, last = sublayer.linears
        joined = Linear(name, first[0].inputs, sum(linear.outputs for linear in first), first[0].bias)
        return replace(sublayer, linears=(joined, last))


def _with_experts(config: Config, dense: Architecture, width: int) -> Block:
    count, active = config.size("num_local_experts", "num_experts"), config.size("num_experts_per_tok")
    block, experts = dense.blocks[0], layers.gated_experts(dense.hidden, count, active, width)
    return replace(block, sublayers=block.sublayers[:1], experts=experts)


def _with_windows(model: Architecture, config: Config, interval: int) -> Architecture:
    """Splits the one block into those that attend to a sliding window, and the rest."""
    (block,) = model.blocks
    attention, *rest = block.sublayers
    sliding = replace(block, sublayers=(replace(attention, window=config.count("sliding_window")), *rest))
    blocks = repeated({True: block, False: sliding}, config.has_full_attention(interval))
    return replace(model, blocks=tuple(blocks))


def mixtral(config: Config) -> Architecture:
    dense = LlamaLike(key_value_heads=8, bias="none")(config)
    return replace(dense, blocks=(_with_experts(config, dense, config.size("intermediate_size")),))


def qwen3_moe(config: Config) -> Architecture:
    if config.flag("mlp_only_layers") or config.size("decoder_sparse_step", default=1) > 1:
        raise UnknownArchitectureError("it mixes dense layers with experts")
    dense = LlamaLike(key_value_heads=4, head_norms=True)(config)
    return replace(dense, blocks=(_with_experts(config, dense, config.size("moe_intermediate_size")),))


def gpt_oss(config: Config) -> Architecture:
    bias = "all" if config.flag("attention_bias", True) else "none"
    model = LlamaLike(key_value_heads=8, head_dim=64, bias=bias)(config)
    block = _with_experts(config, model, config.size("intermediate_size"))
    assert block.experts
    biases = block.experts.count * (2 * block.experts.width + model.hidden + 1)
    experts = replace(block.experts, size=block.experts.size + biases, kept=7)
    with_sinks = replace(block, other=block.other + config.size("num_attention_heads"), experts=experts)
    return replace(model, blocks=(with_sinks,), norm="gemma", eager_scores=1)


def gemma(config: Config) -> Architecture:
    kind = config.fields["model_type"]
    model = LlamaLike(
        tied=True,
        key_value_heads=16 if kind == "gemma" else 4,
        head_dim=256,
        norms=2 if kind == "gemma" else 4,
        head_norms=kind == "gemma3_text",
    )(config)
    caps = config.flag("final_logit_softcapping", kind == "gemma2")
    return replace(model, norm="gemma", caps_logits=caps, eager_scores=2 * (kind == "gemma2"))


def gemma3(config: Config) -> Architecture:
    # The published composite configs leave these out where they are the defaults.
    config = config.over(
        vocab_size=262208, num_attention_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    return _with_windows(gemma(config), config, config.size("sliding_window_pattern", default=6))


def olmo3(config: Config) -> Architecture:
    """Its norms of queries and keys span all heads, and have a weight for each value."""
    model = LlamaLike(head_norms=True)(config)
    block = replace(model.blocks[0], other=2 * model.hidden + model.blocks[0].head_norms)
    return _with_windows(replace(model, blocks=(block,), norm="gemma"), config.over(sliding_window=4096), 4)


def nemotron(config: Config) -> Architecture:
    model = LlamaLike()(config)
    hidden, (block,) = model.hidden, model.blocks
    network = layers.squared_relu_network(
        hidden, config.size("intermediate_size"), bias=config.flag("mlp_bias")
    )
    block = replace(block, sublayers=(block.sublayers[0], network), other=4 * hidden)
    return replace(model, blocks=(block,), other=2 * hidden, norm="layer")


def glm4(config: Config) -> Architecture:
    bias = "qkv" if config.flag("attention_bias", True) else "none"
    norms = 4 if config.fields["model_type"] == "glm4" else 2
    return LlamaLike(key_value_heads=2, head_dim=128, bias=bias, norms=norms, fused=("gate_up_proj",))(config)


def llama4(config: Config) -> Architecture:
    """transformers sends every token through every expert, and weighs those that were not chosen by zero."""
    config = config.over(intermediate_size_mlp=16384, num_local_experts=16, num_experts_per_tok=1)
    model = LlamaLike(key_value_heads=8, head_dim=128)(config)
    attention, shared = model.blocks[0].sublayers
    sparse = _with_experts(config, model, config.size("intermediate_size"))
    assert sparse.experts
    network = layers.gated_network(model.hidden, config.size("intermediate_size_mlp"))
    blocks = {
        False: replace(model.blocks[0], sublayers=(attention, network)),
        True: replace(sparse, sublayers=(attention, shared), experts=replace(sparse.experts, runs_all=True)),
    }
    step, chosen = config.size("interleave_moe_layer_step", default=1), config.fields.get("moe_layers")
    chosen = chosen if isinstance(chosen, list) else config.layers[step - 1 :: step]
    has_experts = [layer in chosen for layer in config.layers]
    return replace(model, blocks=tuple(repeated(blocks, has_experts)), spaces_experts=are_spaced(has_experts))
