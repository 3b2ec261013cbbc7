title: Gemma 4
source: >-
  hf_model_configs.py in github.com/AI-Hypercomputer/maxtext; the tower for sound, tunix/models/gemma4 in
  github.com/google/tunix.
traits: [large_vocabulary]
architecture:
  model_type: gemma4
  tie_word_embeddings: true
  text_config:
    vocab_size: 262144
    vocab_size_per_layer_input: 262144
    head_dim: 256
    global_head_dim: 512
    final_logit_softcapping: 30.0

models:
  e2b:
    hub: google/gemma-4-E2B
    instruct: google/gemma-4-E2B-it
    hardware:
      qlora: {instance: g5.2xlarge} # the per-layer embedding passes through the host in one piece
    architecture:
      text_config:
        hidden_size: 1536
        intermediate_size: 6144
        num_hidden_layers: 35
        num_attention_heads: 8
        num_key_value_heads: 1
        hidden_size_per_layer_input: 256
        num_kv_shared_layers: 20
        use_double_wide_mlp: true
        sliding_window: 512
        max_position_embeddings: 131072
        layer_types: [
          sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
          sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
          sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
          sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
          sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
          sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
          sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
        ]
      vision_config: &small_vision
        hidden_size: 768
        intermediate_size: 3072
        num_hidden_layers: 16
        num_attention_heads: 12
        num_key_value_heads: 12
        head_dim: 64
        use_clipped_linears: true
      audio_config: &audio
        hidden_size: 1024
        num_hidden_layers: 12
        num_attention_heads: 8
        output_proj_dims: 1536
  e4b:
    hub: google/gemma-4-E4B
    instruct: google/gemma-4-E4B-it
    hardware:
      qlora: {instance: g5.2xlarge}
      dpo: {instance: p4de.24xlarge}
    architecture:
      text_config:
        hidden_size: 2560
        intermediate_size: 10240
        num_hidden_layers: 42
        num_attention_heads: 8
        num_key_value_heads: 2
        hidden_size_per_layer_input: 256
        num_kv_shared_layers: 18
        sliding_window: 512
        max_position_embeddings: 131072
      vision_config: *small_vision
      audio_config: *audio
  26b-a4b:
    hub: google/gemma-4-26B-A4B
    instruct: google/gemma-4-26B-A4B-it
    traits: [experts, large_vocabulary]
    architecture:
      text_config:
        hidden_size: 2816
        intermediate_size: 2112
        num_hidden_layers: 30
        num_attention_heads: 16
        num_key_value_heads: 8
        num_global_key_value_heads: 2
        attention_k_eq_v: true
        hidden_size_per_layer_input: 0
        enable_moe_block: true
        moe_intermediate_size: 704
        num_experts: 128
        top_k_experts: 8
        use_bidirectional_attention: vision
        sliding_window: 1024
        max_position_embeddings: 262144
      vision_config: &large_vision
        hidden_size: 1152
        intermediate_size: 4304
        num_hidden_layers: 27
        num_attention_heads: 16
        num_key_value_heads: 16
        head_dim: 72
        standardize: true
  31b:
    hub: google/gemma-4-31B
    instruct: google/gemma-4-31B-it
    architecture:
      text_config:
        hidden_size: 5376
        intermediate_size: 21504
        num_hidden_layers: 60
        num_attention_heads: 32
        num_key_value_heads: 16
        num_global_key_value_heads: 4
        attention_k_eq_v: true
        hidden_size_per_layer_input: 0
        use_bidirectional_attention: vision
        sliding_window: 1024
        max_position_embeddings: 262144
      vision_config: *large_vision
