title: DeepSeek R1 distillations
source: >-
  Llama, litgpt/config.py in github.com/Lightning-AI/litgpt; Qwen 1.5B, tunix/models in
  github.com/google/tunix. The other Qwen sizes have litgpt's figures for the base models that the README of
  DeepSeek-R1 names.
architecture:
  model_type: qwen2
  vocab_size: 152064
  max_position_embeddings: 131072
  tie_word_embeddings: false

models:
  1.5b:
    hub: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
    architecture:
      hidden_size: 1536
      intermediate_size: 8960
      num_hidden_layers: 28
      num_attention_heads: 12
      num_key_value_heads: 2
      vocab_size: 151936
  7b:
    hub: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
    architecture:
      hidden_size: 3584
      intermediate_size: 18944
      num_hidden_layers: 28
      num_attention_heads: 28
      num_key_value_heads: 4
  8b:
    hub: deepseek-ai/DeepSeek-R1-Distill-Llama-8B
    architecture:
      model_type: llama
      vocab_size: 128256
      hidden_size: 4096
      intermediate_size: 14336
      num_hidden_layers: 32
      num_attention_heads: 32
      num_key_value_heads: 8
  14b:
    hub: deepseek-ai/DeepSeek-R1-Distill-Qwen-14B
    architecture:
      hidden_size: 5120
      intermediate_size: 13824
      num_hidden_layers: 48
      num_attention_heads: 40
      num_key_value_heads: 8
  32b:
    hub: deepseek-ai/DeepSeek-R1-Distill-Qwen-32B
    architecture:
      hidden_size: 5120
      intermediate_size: 27648
      num_hidden_layers: 64
      num_attention_heads: 40
      num_key_value_heads: 8
  70b:
    hub: deepseek-ai/DeepSeek-R1-Distill-Llama-70B
    architecture:
      model_type: llama
      vocab_size: 128256
      hidden_size: 8192
      intermediate_size: 28672
      num_hidden_layers: 80
      num_attention_heads: 64
      num_key_value_heads: 8
