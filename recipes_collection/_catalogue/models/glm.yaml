title: GLM
source: >-
  scripts/models in github.com/THUDM/slime, and the defaults of the configs in transformers; GLM-5, the copy of its
  config.json in github.com/ai-dynamo/aiconfigurator.
architecture:
  tie_word_embeddings: false

models:
  4-9b:
    hub: zai-org/GLM-4-9B-0414
    architecture:
      model_type: glm4
      vocab_size: 151552
      hidden_size: 4096
      intermediate_size: 13696
      num_hidden_layers: 40
      num_attention_heads: 32
      num_key_value_heads: 2
      head_dim: 128
      attention_bias: true
      max_position_embeddings: 32768
  4.5-air:
    hub: zai-org/GLM-4.5-Air
    traits: [experts]
    architecture:
      model_type: glm4_moe
      vocab_size: 151552
      hidden_size: 4096
      intermediate_size: 10944
      num_hidden_layers: 46
      num_attention_heads: 96
      num_key_value_heads: 8
      head_dim: 128
      attention_bias: true
      first_k_dense_replace: 1
      moe_intermediate_size: 1408
      n_routed_experts: 128
      num_experts_per_tok: 8
      max_position_embeddings: 131072
  "4.5":
    hub: zai-org/GLM-4.5
    traits: [experts]
    architecture:
      model_type: glm4_moe
      vocab_size: 151552
      hidden_size: 5120
      intermediate_size: 12288
      num_hidden_layers: 92
      num_attention_heads: 96
      num_key_value_heads: 8
      head_dim: 128
      attention_bias: true
      use_qk_norm: true
      first_k_dense_replace: 3
      moe_intermediate_size: 1536
      n_routed_experts: 160
      num_experts_per_tok: 8
      max_position_embeddings: 131072
  4.7-flash:
    hub: zai-org/GLM-4.7-Flash
    traits: [experts, latent_attention]
    architecture:
      model_type: glm4_moe_lite
      vocab_size: 154880
      hidden_size: 2048
      intermediate_size: 10240
      num_hidden_layers: 47
      num_attention_heads: 20
      num_key_value_heads: 20
      q_lora_rank: 768
      kv_lora_rank: 512
      qk_nope_head_dim: 192
      qk_rope_head_dim: 64
      v_head_dim: 256
      moe_intermediate_size: 1536
      n_routed_experts: 64
      num_experts_per_tok: 4
      max_position_embeddings: 202752
  "5":
    hub: zai-org/GLM-5
    traits: [experts, latent_attention]
    architecture:
      model_type: glm_moe_dsa
      vocab_size: 154880
      hidden_size: 6144
      intermediate_size: 12288
      num_hidden_layers: 78
      num_attention_heads: 64
      num_key_value_heads: 64
      q_lora_rank: 2048
      kv_lora_rank: 512
      qk_nope_head_dim: 192
      qk_rope_head_dim: 64
      v_head_dim: 256
      index_n_heads: 32
      index_head_dim: 128
      first_k_dense_replace: 3
      moe_intermediate_size: 2048
      n_routed_experts: 256
      num_experts_per_tok: 8
      max_position_embeddings: 202752
