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

_ALTERNATING = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 12,
}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
}
_ROUTED = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1}
_LATENT = {
    **_ROUTED,
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "head_dim"), 8),
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
}
_PARTS = {
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": {**_LINEAR, "shared_expert_intermediate_size": 64},
    "gemma3_text": _ALTERNATING,
    "gemma4_text": {**_ALTERNATING, "global_head_dim": 32},
    "llama4_text": {"intermediate_size_mlp": 64, "no_rope_layers": [1, 0], "num_experts_per_tok": 1},
    "nemotron": {"head_dim": 16, "num_key_value_heads": 2},
    "nemotron_h": {
        **_ROUTED,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        **dict.fromkeys(("ssm_state_size", "mamba_head_dim", "chunk_size"), 16),
        "mamba_num_heads": 8,
        "n_groups": 2,
        "moe_shared_expert_intermediate_size": 64,
    },
    "olmo3": _ALTERNATING,
    "glm4": {},
    "glm4_moe": {**_ROUTED, "first_k_dense_replace": 1},
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _LATENT),
    "glm_moe_dsa": {**_LATENT, "index_topk": 8, "index_head_dim": 16, "index_n_heads": 16},
    "phi3": {},
    "siglip_vision_model": {"image_size": 28, "patch_size": 14},
    **{
        f"{name}_vision": {"depth": 2, "out_hidden_size": 64, "num_position_embeddings": 16, "patch_size": 2}
        for name in ("qwen3_5", "qwen3_5_moe")
    },
    "gemma4_vision": {"position_embedding_size": 16, "patch_size": 2},
    "gemma4_audio": {"output_proj_dims": 64, "subsampling_conv_channels": [16, 8]},
    "llama4_vision_model": {
        **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64),
        "intermediate_size": 256,
        "image_size": 28,
    },
}
"""Gives each of these types a layer of each of its kinds, whatever sizes its config leaves to the defaults."""
_IF_SET = {
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 16,
    "num_global_key_value_heads": 1,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_latent_size": 32,
}
_BY_LAYER = ("layer_types", "per_layer_config", "moe_layers", "no_rope_layers", "hybrid_override_pattern")


def shrunken_config(full, **more):
    """`more` is for the language model."""
    import transformers

    return transformers.AutoConfig.for_model(**_shrunken(full, more))


def _shrunken(full, more):
    import transformers

    fields = {key: SMALL.get(key, value) for key, value in full.items() if key != "name_or_path"}
    usual = transformers.AutoConfig.for_model(full["model_type"]).to_dict()
    if "text_config" in usual:
        for key in ("text_config", "vision_config", "audio_config"):
            if usual.get(key) or full.get(key):
                own = {
                    "model_type": (usual[key] or {}).get("model_type", f"gemma4_{key[:-7]}"),
                    **full.get(key, {}),
                }
                fields[key] = _shrunken(own, more if key == "text_config" else {})
        return fields | {
            key: value for key, value in more.items() if key in full and key.endswith("token_id")
        }
    if (parts := _PARTS.get(full["model_type"])) is None:
        return fields | more
    given = usual | full
    fields = {key: value for key, value in fields.items() if key not in _BY_LAYER}
    fields |= {key: value for key, value in (SMALL | _IF_SET).items() if given.get(key)}
    for rope in ("rope_scaling", "rope_parameters"):
        if "long_factor" in (fields.get(rope) or ()):
            size = int(
                8 * (fields[rope].get("partial_rotary_factor") or given.get("partial_rotary_factor", 1))
            )
            fields[rope] = fields[rope] | {
                key: fields[rope][key][:size] for key in ("long_factor", "short_factor")
            }
    if "vocab_size_per_layer_input" in usual:
        fields["vocab_size_per_layer_input"] = more.get("vocab_size", given["vocab_size"])
    return fields | parts | more
