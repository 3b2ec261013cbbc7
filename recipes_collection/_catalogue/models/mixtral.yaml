title: Mixtral
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt.
traits: [experts]
architecture:
  model_type: mixtral
  num_local_experts: 8
  num_experts_per_tok: 2
  tie_word_embeddings: false

models:
  8x7b:
    hub: mistralai/Mixtral-8x7B-v0.1
    instruct: mistralai/Mixtral-8x7B-Instruct-v0.1
    architecture:
      hidden_size: 4096
      intermediate_size: 14336
      num_hidden_layers: 32
      num_attention_heads: 32
      num_key_value_heads: 8
      vocab_size: 32000
      max_position_embeddings: 32768
  8x22b:
    hub: mistralai/Mixtral-8x22B-Instruct-v0.1
    architecture:
      hidden_size: 6144
      intermediate_size: 16384
      num_hidden_layers: 56
      num_attention_heads: 48
      num_key_value_heads: 8
      vocab_size: 32768
      max_position_embeddings: 65536
