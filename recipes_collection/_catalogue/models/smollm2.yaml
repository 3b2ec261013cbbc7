title: SmolLM2
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt; the tied embeddings, the config.json of 135M, and the
  parameter counts in the names of the others.
architecture:
  model_type: llama
  vocab_size: 49152
  max_position_embeddings: 8192
  tie_word_embeddings: true

models:
  135m:
    hub: HuggingFaceTB/SmolLM2-135M
    instruct: HuggingFaceTB/SmolLM2-135M-Instruct
    architecture:
      hidden_size: 576
      intermediate_size: 1536
      num_hidden_layers: 30
      num_attention_heads: 9
      num_key_value_heads: 3
  360m:
    hub: HuggingFaceTB/SmolLM2-360M
    instruct: HuggingFaceTB/SmolLM2-360M-Instruct
    architecture:
      hidden_size: 960
      intermediate_size: 2560
      num_hidden_layers: 32
      num_attention_heads: 15
      num_key_value_heads: 5
  1.7b:
    hub: HuggingFaceTB/SmolLM2-1.7B
    instruct: HuggingFaceTB/SmolLM2-1.7B-Instruct
    architecture:
      hidden_size: 2048
      intermediate_size: 8192
      num_hidden_layers: 24
      num_attention_heads: 32
      num_key_value_heads: 32
