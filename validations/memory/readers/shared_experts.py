"""Reads DeepSeek V3 and the GLMs that follow it: a few dense blocks, then routed experts beside a shared one."""

from collections.abc import Sequence
from dataclasses import replace

from validations.memory.architecture import Architecture, Block, Linear, Sublayer
from validations.memory.readers import layers
from validations.memory.readers.config import Config, model_of, repeated
from validations.memory.readers.llama_like import LlamaLike


def _latent_attention(config: Config) -> Block:
    """Returns a block with only its attention. Keys and values are cached as one narrow latent."""
    hidden, heads, rank = map(config.size, ("hidden_size", "num_attention_heads", "kv_lora_rank"))
    plain, rotary, values = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    queries, query_rank = heads * (plain + rotary), config.count("q_lora_rank")
    bias = config.flag("attention_bias")
    to_queries = [Linear("q_proj", hidden, queries)]
    if query_rank:
        to_queries = [Linear("q_a_proj", hidden, query_rank, bias), Linear("q_b_proj", query_rank, queries)]
    linears = (
        *to_queries,
        Linear("kv_a_proj_with_mqa", hidden, rank + rotary, bias),
        Linear("kv_b_proj", rank, heads * (plain + values)),
        Linear("o_proj", heads * values, hidden, bias),
    )
    # The values are a view of kv_b_proj's result, which keeps the part that went into the keys too.
    attention = Sublayer(linears, kept=heads * plain, heads=heads, cached=rank + rotary, queries=queries)
    return Block(1, (attention,), 2, 2 * hidden + rank + query_rank, head_norms=rank + query_rank)


def _dense_and_sparse(config: Config, block: Block) -> dict[bool, Block]:
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    count, active = config.size("n_routed_experts", "num_local_experts"), config.size("num_experts_per_tok")
    network = layers.gated_network(hidden, config.size("intermediate_size"))
    shared = layers.gated_network(hidden, width * config.over(n_shared_experts=1).count("n_shared_experts"))
    experts = layers.gated_experts(hidden, count, active, width)
    return {
        False: replace(block, sublayers=(block.sublayers[0], network)),
        True: replace(block, sublayers=(block.sublayers[0], shared), experts=experts),
    }


def _has_experts(config: Config, usually_dense: int) -> Sequence[bool]:
    dense = config.over(first_k_dense_replace=usually_dense).count("first_k_dense_replace")
    usual = ("dense" if layer < dense else "sparse" for layer in config.layers)
    return [kind == "sparse" for kind in config.of_each_layer("mlp_layer_types", usual)]


def _model(config: Config, blocks: Sequence[Block]) -> Architecture:
    hidden = config.size("hidden_size")
    return model_of(config, hidden, *blocks, tied=False, other=hidden)


def glm4_moe(config: Config) -> Architecture:
    bias = "qkv" if config.flag("attention_bias") else "none"
    dense = LlamaLike(key_value_heads=8, bias=bias, head_norms=config.flag("use_qk_norm"))(config)
    return _model(config, repeated(_dense_and_sparse(config, dense.blocks[0]), _has_experts(config, 1)))


def deepseek_v3(config: Config) -> Architecture:
    config = config.over(q_lora_rank=1536)
    return _model(
        config, repeated(_dense_and_sparse(config, _latent_attention(config)), _has_experts(config, 3))
    )


def glm4_moe_lite(config: Config) -> Architecture:
    # Its class ignores first_k_dense_replace.
    config = Config({"q_lora_rank": 768, **config.fields, "first_k_dense_replace": 1})
    return deepseek_v3(config)


def glm_moe_dsa(config: Config) -> Architecture:
    """An indexer chooses the keys that a query sees. transformers makes a mask of them, and attends as usual."""
    hidden, heads, head_dim = map(config.size, ("hidden_size", "index_n_heads", "index_head_dim"))
    indexer = (
        Linear("wq_b", config.size("q_lora_rank"), heads * head_dim),
        Linear("wk", hidden, head_dim),
        Linear("weights_proj", hidden, heads),
    )
    plain = _latent_attention(config)
    (attention,) = plain.sublayers
    *first, last = attention.linears
    attention = replace(attention, linears=(*first, *indexer, last), cached=attention.cached + head_dim)
    indexed = replace(plain, sublayers=(attention,), other=plain.other + 2 * head_dim)
    blocks = {
        (has_indexer, has_experts): block
        for has_indexer, start in ((False, plain), (True, indexed))
        for has_experts, block in _dense_and_sparse(config, start).items()
    }
    kinds = zip(_has_indexer(config), _has_experts(config, 3), strict=True)
    return replace(_model(config, repeated(blocks, kinds)), makes_masks=True)


def _has_indexer(config: Config) -> Sequence[bool]:
    every = config.count("index_topk_freq") or 1
    first = config.over(index_skip_topk_offset=2).count("index_skip_topk_offset") - 1
    usual = ["shared" if max(layer - first, 0) % every else "full" for layer in config.layers]
    pattern = config.fields.get("index_topk_pattern")
    kinds = config.of_each_layer("indexer_types", pattern if isinstance(pattern, str | list) else usual)
    return [kind in ("full", "F") for kind in kinds]
