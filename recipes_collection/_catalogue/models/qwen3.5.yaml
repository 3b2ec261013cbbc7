title: Qwen3.5
source: >-
  Up to 9B, torchtitan/models/qwen3_5 in github.com/pytorch/torchtitan; the others, the copies of config.json in
  github.com/ai-dynamo/aiconfigurator.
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
  0.8b:
    hub: Qwen/Qwen3.5-0.8B
    architecture:
      tie_word_embeddings: true
      text_config:
        hidden_size: 1024
        intermediate_size: 3584
        num_hidden_layers: 24
        num_attention_heads: 8
        num_key_value_heads: 2
        linear_num_value_heads: 16
        tie_word_embeddings: true
      vision_config:
        depth: 12
        hidden_size: 768
        intermediate_size: 3072
        num_heads: 12
        out_hidden_size: 1024
  2b:
    hub: Qwen/Qwen3.5-2B
    architecture:
      tie_word_embeddings: true
      text_config:
        hidden_size: 2048
        intermediate_size: 6144
        num_hidden_layers: 24
        num_attention_heads: 8
        num_key_value_heads: 2
        linear_num_value_heads: 16
        tie_word_embeddings: true
      vision_config:
        depth: 24
        hidden_size: 1024
        intermediate_size: 4096
        num_heads: 16
        out_hidden_size: 2048
  4b:
    hub: Qwen/Qwen3.5-4B
    architecture:
      tie_word_embeddings: true
      text_config:
        hidden_size: 2560
        intermediate_size: 9216
        num_hidden_layers: 32
        num_attention_heads: 16
        num_key_value_heads: 4
        linear_num_value_heads: 32
        tie_word_embeddings: true
      vision_config:
        depth: 24
        hidden_size: 1024
        intermediate_size: 4096
        num_heads: 16
        out_hidden_size: 2560
  9b:
    hub: Qwen/Qwen3.5-9B
    architecture:
      text_config:
        hidden_size: 4096
        intermediate_size: 12288
        num_hidden_layers: 32
        num_attention_heads: 16
        num_key_value_heads: 4
        linear_num_value_heads: 32
      vision_config:
        out_hidden_size: 4096
  27b:
    hub: Qwen/Qwen3.5-27B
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
  35b-a3b:
    hub: Qwen/Qwen3.5-35B-A3B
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
  122b-a10b:
    hub: Qwen/Qwen3.5-122B-A10B
    traits: [experts, linear_attention, large_vocabulary]
    architecture:
      model_type: qwen3_5_moe
      text_config:
        hidden_size: 3072
        num_hidden_layers: 48
        num_attention_heads: 32
        num_key_value_heads: 2
        linear_num_value_heads: 64
        moe_intermediate_size: 1024
        shared_expert_intermediate_size: 1024
        num_experts: 256
        num_experts_per_tok: 8
      vision_config:
        out_hidden_size: 3072
  397b-a17b:
    hub: Qwen/Qwen3.5-397B-A17B
    traits: [experts, linear_attention, large_vocabulary]
    architecture:
      model_type: qwen3_5_moe
      text_config:
        hidden_size: 4096
        num_hidden_layers: 60
        num_attention_heads: 32
        num_key_value_heads: 2
        linear_num_value_heads: 64
        moe_intermediate_size: 1024
        shared_expert_intermediate_size: 1024
        num_experts: 512
        num_experts_per_tok: 10
      vision_config:
        out_hidden_size: 4096
