title: T5
source: >-
  small, the defaults of T5Config in transformers; base, examples/t5/t5_1_0/base.gin in
  github.com/google-research/t5x.
traits: [not_causal]
architecture:
  model_type: t5
  vocab_size: 32128
  d_kv: 64
  feed_forward_proj: relu

models:
  small:
    hub: google-t5/t5-small
    architecture:
      d_model: 512
      d_ff: 2048
      num_layers: 6
      num_heads: 8
  base:
    hub: google-t5/t5-base
    architecture:
      d_model: 768
      d_ff: 3072
      num_layers: 12
      num_heads: 12
