title: Nemotron 3
source: >-
  The copies of config.json in github.com/ai-dynamo/aiconfigurator.
traits: [experts, mamba]
architecture:
  model_type: nemotron_h
  vocab_size: 131072
  num_key_value_heads: 2
  head_dim: 128
  mamba_head_dim: 64
  ssm_state_size: 128
  n_groups: 8
  max_position_embeddings: 262144
  tie_word_embeddings: false

# A pattern has a letter for each layer: M for Mamba, E for experts and * for attention.
models:
  30b-a3b:
    hub: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
    architecture:
      hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
      hidden_size: 2688
      num_attention_heads: 32
      mamba_num_heads: 64
      moe_intermediate_size: 1856
      moe_shared_expert_intermediate_size: 3712
      n_routed_experts: 128
      num_experts_per_tok: 6
  120b-a12b:
    hub: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
    architecture:
      hybrid_override_pattern: MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME
      hidden_size: 4096
      num_attention_heads: 32
      mamba_num_heads: 128
      moe_intermediate_size: 2688
      moe_shared_expert_intermediate_size: 5376
      moe_latent_size: 1024
      n_routed_experts: 512
      num_experts_per_tok: 22
  550b-a55b:
    hub: nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16
    architecture:
      hybrid_override_pattern: MEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
      hidden_size: 8192
      num_attention_heads: 64
      mamba_num_heads: 256
      moe_intermediate_size: 5120
      moe_shared_expert_intermediate_size: 10240
      moe_latent_size: 2048
      n_routed_experts: 512
      num_experts_per_tok: 22
