title: Qwen 3
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt; which sizes tie their embeddings, tunix/models in
  github.com/google/tunix.
architecture:
  model_type: qwen3
  vocab_size: 151936
  head_dim: 128
  max_position_embeddings: 40960
  tie_word_embeddings: false

models:
  0.6b:
    hub: Qwen/Qwen3-0.6B
    architecture:
      hidden_size: 1024
      intermediate_size: 3072
      num_hidden_layers: 28
      num_attention_heads: 16
      num_key_value_heads: 8
      tie_word_embeddings: true
  1.7b:
    hub: Qwen/Qwen3-1.7B
    architecture:
      hidden_size: 2048
      intermediate_size: 6144
      num_hidden_layers: 28
      num_attention_heads: 16
      num_key_value_heads: 8
      tie_word_embeddings: true
  4b:
    hub: Qwen/Qwen3-4B
    architecture:
      hidden_size: 2560
      intermediate_size: 9728
      num_hidden_layers: 36
      num_attention_heads: 32
      num_key_value_heads: 8
      tie_word_embeddings: true
  8b:
    hub: Qwen/Qwen3-8B
    architecture:
      hidden_size: 4096
      intermediate_size: 12288
      num_hidden_layers: 36
      num_attention_heads: 32
      num_key_value_heads: 8
  14b:
    hub: Qwen/Qwen3-14B
    architecture:
      hidden_size: 5120
      intermediate_size: 17408
      num_hidden_layers: 40
      num_attention_heads: 40
      num_key_value_heads: 8
  32b:
    hub: Qwen/Qwen3-32B
    architecture:
      hidden_size: 5120
      intermediate_size: 25600
      num_hidden_layers: 64
      num_attention_heads: 64
      num_key_value_heads: 8
  30b-a3b:
    hub: Qwen/Qwen3-30B-A3B
    traits: [experts]
    architecture:
      model_type: qwen3_moe
      hidden_size: 2048
      intermediate_size: 6144
      num_hidden_layers: 48
      num_attention_heads: 32
      num_key_value_heads: 4
      moe_intermediate_size: 768
      num_experts: 128
      num_experts_per_tok: 8
