title: gpt-oss
source: >-
  20B, configs/models/gpt-oss-20b.yml in github.com/AI-Hypercomputer/maxtext; 120B, the defaults of
  GptOssConfig in transformers.
traits: [experts, large_vocabulary]
architecture:
  model_type: gpt_oss
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  num_experts_per_tok: 4
  max_position_embeddings: 131072
  tie_word_embeddings: false

models:
  20b:
    hub: openai/gpt-oss-20b
    architecture:
      num_hidden_layers: 24
      num_local_experts: 32
  120b:
    hub: openai/gpt-oss-120b
    architecture:
      num_hidden_layers: 36
      num_local_experts: 128
