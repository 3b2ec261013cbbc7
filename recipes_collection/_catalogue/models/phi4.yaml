title: Phi-4
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt. Only with tied embeddings has the mini its published size.
architecture:
  model_type: phi3

models:
  mini:
    hub: microsoft/Phi-4-mini-instruct
    traits: [large_vocabulary]
    architecture:
      vocab_size: 200064
      hidden_size: 3072
      intermediate_size: 8192
      num_hidden_layers: 32
      num_attention_heads: 24
      num_key_value_heads: 8
      max_position_embeddings: 131072
      tie_word_embeddings: true
  14b:
    hub: microsoft/phi-4
    architecture:
      vocab_size: 100352
      hidden_size: 5120
      intermediate_size: 17920
      num_hidden_layers: 40
      num_attention_heads: 40
      num_key_value_heads: 10
      max_position_embeddings: 16384
      tie_word_embeddings: false
