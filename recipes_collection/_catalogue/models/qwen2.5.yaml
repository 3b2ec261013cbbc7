title: Qwen 2.5
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt; which sizes tie their embeddings, tunix/models in
  github.com/google/tunix.
architecture:
  model_type: qwen2
  vocab_size: 152064
  max_position_embeddings: 131072
  tie_word_embeddings: false

models:
  0.5b:
    hub: Qwen/Qwen2.5-0.5B
    instruct: Qwen/Qwen2.5-0.5B-Instruct
    architecture:
      hidden_size: 896
      intermediate_size: 4864
      num_hidden_layers: 24
      num_attention_heads: 14
      num_key_value_heads: 2
      vocab_size: 151936
      tie_word_embeddings: true
      max_position_embeddings: 32768
  1.5b:
    hub: Qwen/Qwen2.5-1.5B
    instruct: Qwen/Qwen2.5-1.5B-Instruct
    architecture:
      hidden_size: 1536
      intermediate_size: 8960
      num_hidden_layers: 28
      num_attention_heads: 12
      num_key_value_heads: 2
      vocab_size: 151936
      tie_word_embeddings: true
  3b:
    hub: Qwen/Qwen2.5-3B
    instruct: Qwen/Qwen2.5-3B-Instruct
    architecture:
      hidden_size: 2048
      intermediate_size: 11008
      num_hidden_layers: 36
      num_attention_heads: 16
      num_key_value_heads: 2
      vocab_size: 151936
      tie_word_embeddings: true
      max_position_embeddings: 32768
  7b:
    hub: Qwen/Qwen2.5-7B
    instruct: Qwen/Qwen2.5-7B-Instruct
    architecture:
      hidden_size: 3584
      intermediate_size: 18944
      num_hidden_layers: 28
      num_attention_heads: 28
      num_key_value_heads: 4
  14b:
    hub: Qwen/Qwen2.5-14B
    instruct: Qwen/Qwen2.5-14B-Instruct
    architecture:
      hidden_size: 5120
      intermediate_size: 13824
      num_hidden_layers: 48
      num_attention_heads: 40
      num_key_value_heads: 8
  32b:
    hub: Qwen/Qwen2.5-32B
    instruct: Qwen/Qwen2.5-32B-Instruct
    architecture:
      hidden_size: 5120
      intermediate_size: 27648
      num_hidden_layers: 64
      num_attention_heads: 40
      num_key_value_heads: 8
  72b:
    hub: Qwen/Qwen2.5-72B
    instruct: Qwen/Qwen2.5-72B-Instruct
    architecture:
      hidden_size: 8192
      intermediate_size: 29568
      num_hidden_layers: 80
      num_attention_heads: 64
      num_key_value_heads: 8
