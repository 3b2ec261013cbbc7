title: Llama 3.3
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt.
gated: true
architecture:
  model_type: llama
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: false

models:
  70b:
    hub: meta-llama/Llama-3.3-70B-Instruct
    also: [lora_trn1, lora_trn2]
    architecture:
      hidden_size: 8192
      intermediate_size: 28672
      num_hidden_layers: 80
      num_attention_heads: 64
      num_key_value_heads: 8
