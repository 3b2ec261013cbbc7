"""A real model's config with sizes that train in a moment."""

SMALL = {
    **dict.fromkeys(
        ("hidden_size", "n_embd", "d_model", "intermediate_size", "moe_intermediate_size", "d_ff"), 64
    ),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "num_key_value_heads", "num_kv_heads"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_heads"), 4),
    **dict.fromkeys(("head_dim", "d_kv"), 16),
    "num_decoder_layers": 2,
    "num_local_experts": 3,
    "num_experts": 3,
    "num_experts_per_tok": 2,
}


def shrunken_config(full, **more):
    import transformers

    fields = {key: SMALL.get(key, value) for key, value in full.items() if key != "name_or_path"}
    return transformers.AutoConfig.for_model(**fields | more)
