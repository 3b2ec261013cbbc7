title: Gemma
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt; the tied embeddings, the config's default in
  transformers.
gated: true
traits: [large_vocabulary]
architecture:
  model_type: gemma
  vocab_size: 256000
  head_dim: 256
  max_position_embeddings: 8192
  tie_word_embeddings: true

models:
  2b:
    hub: google/gemma-2b
    instruct: google/gemma-2b-it
    architecture:
      hidden_size: 2048
      intermediate_size: 16384
      num_hidden_layers: 18
      num_attention_heads: 8
      num_key_value_heads: 1
  7b:
    hub: google/gemma-7b
    instruct: google/gemma-7b-it
    architecture:
      hidden_size: 3072
      intermediate_size: 24576
      num_hidden_layers: 28
      num_attention_heads: 16
      num_key_value_heads: 16
