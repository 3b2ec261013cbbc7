title: Qwen3.6
source: >-
  The copies of the quantised models' config.json in github.com/ai-dynamo/aiconfigurator.
traits: [large_vocabulary]
architecture:
  model_type: qwen3_5
  tie_word_embeddings: false
  text_config:
    vocab_size: 248320
    head_dim: 256
    linear_num_key_heads: 16
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    max_position_embeddings: 262144
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    num_heads: 16

models:
  35b-a3b:
    hub: Qwen/Qwen3.6-35B-A3B
    traits: [experts, linear_attention, large_vocabulary]
    architecture:
      model_type: qwen3_5_moe
      text_config:
        hidden_size: 2048
        num_hidden_layers: 40
        num_attention_heads: 16
        num_key_value_heads: 2
        linear_num_value_heads: 32
        moe_intermediate_size: 512
        shared_expert_intermediate_size: 512
        num_experts: 256
        num_experts_per_tok: 8
      vision_config:
        out_hidden_size: 2048
  27b:
    hub: Qwen/Qwen3.6-27B
    architecture:
      text_config:
        hidden_size: 5120
        intermediate_size: 17408
        num_hidden_layers: 64
        num_attention_heads: 24
        num_key_value_heads: 4
        linear_num_value_heads: 48
      vision_config:
        out_hidden_size: 5120
