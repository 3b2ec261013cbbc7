title: Falcon
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt; the switches and the tied embeddings, FalconConfig in
  transformers.
architecture:
  model_type: falcon
  vocab_size: 65024
  max_position_embeddings: 2048
  tie_word_embeddings: true

models:
  7b:
    hub: tiiuae/falcon-7b
    instruct: tiiuae/falcon-7b-instruct
    architecture:
      hidden_size: 4544
      num_hidden_layers: 32
      num_attention_heads: 71
      multi_query: true
  40b:
    hub: tiiuae/falcon-40b
    instruct: tiiuae/falcon-40b-instruct
    architecture:
      hidden_size: 8192
      num_hidden_layers: 60
      num_attention_heads: 128
      num_kv_heads: 8
      new_decoder_architecture: true
