title: mT5
source: >-
  small, the defaults of MT5Config in transformers; base has mT5's vocabulary and the sizes of
  examples/t5/t5_1_1/base.gin in github.com/google-research/t5x.
traits: [not_causal]
architecture:
  model_type: mt5
  vocab_size: 250112
  d_kv: 64
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false

models:
  small:
    hub: google/mt5-small
    architecture:
      d_model: 512
      d_ff: 1024
      num_layers: 8
      num_heads: 6
  base:
    hub: google/mt5-base
    architecture:
      d_model: 768
      d_ff: 2048
      num_layers: 12
      num_heads: 12
