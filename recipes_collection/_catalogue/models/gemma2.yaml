title: Gemma 2
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt; the tied embeddings, the config's default in
  transformers.
gated: true
traits: [large_vocabulary]
architecture:
  model_type: gemma2
  vocab_size: 256000
  head_dim: 256
  max_position_embeddings: 8192
  tie_word_embeddings: true

models:
  2b:
    hub: google/gemma-2-2b
    instruct: google/gemma-2-2b-it
    architecture:
      hidden_size: 2304
      intermediate_size: 9216
      num_hidden_layers: 26
      num_attention_heads: 8
      num_key_value_heads: 4
  9b:
    hub: google/gemma-2-9b
    instruct: google/gemma-2-9b-it
    architecture:
      hidden_size: 3584
      intermediate_size: 14336
      num_hidden_layers: 42
      num_attention_heads: 16
      num_key_value_heads: 8
  27b:
    hub: google/gemma-2-27b
    instruct: google/gemma-2-27b-it
    architecture:
      hidden_size: 4608
      intermediate_size: 36864
      num_hidden_layers: 46
      num_attention_heads: 32
      num_key_value_heads: 16
      head_dim: 128
