title: DeepSeek V3
source: >-
  The copy of its config.json in github.com/ai-dynamo/aiconfigurator.
traits: [experts, latent_attention]
architecture:
  model_type: deepseek_v3
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  num_hidden_layers: 61
  num_attention_heads: 128
  num_key_value_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  first_k_dense_replace: 3
  moe_intermediate_size: 2048
  n_routed_experts: 256
  num_experts_per_tok: 8
  max_position_embeddings: 163840
  tie_word_embeddings: false

models:
  671b:
    hub: deepseek-ai/DeepSeek-V3-Base
    instruct: deepseek-ai/DeepSeek-V3
    architecture: {}
