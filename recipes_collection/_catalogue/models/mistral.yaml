title: Mistral
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt.
architecture:
  model_type: mistral
  vocab_size: 32768
  max_position_embeddings: 32768
  tie_word_embeddings: false

models:
  7b:
    hub: mistralai/Mistral-7B-v0.3
    instruct: mistralai/Mistral-7B-Instruct-v0.3
    architecture:
      hidden_size: 4096
      intermediate_size: 14336
      num_hidden_layers: 32
      num_attention_heads: 32
      num_key_value_heads: 8
