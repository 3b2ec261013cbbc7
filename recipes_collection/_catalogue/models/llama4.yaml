title: Llama 4
source: >-
  The copies of config.json in github.com/ai-dynamo/aiconfigurator; the tower, configs/models/llama4-17b-16e.yml in
  github.com/AI-Hypercomputer/maxtext.
gated: true
traits: [experts, large_vocabulary]
architecture:
  model_type: llama4
  text_config:
    vocab_size: 202048
    hidden_size: 5120
    intermediate_size: 8192
    intermediate_size_mlp: 16384
    num_hidden_layers: 48
    num_attention_heads: 40
    num_key_value_heads: 8
    head_dim: 128
    num_experts_per_tok: 1
  vision_config:
    hidden_size: 1408
    intermediate_size: 5632
    num_hidden_layers: 34
    num_attention_heads: 16
    image_size: 336
    patch_size: 14
    projector_input_dim: 4096
    projector_output_dim: 4096
    vision_output_dim: 4096

models:
  scout:
    hub: meta-llama/Llama-4-Scout-17B-16E-Instruct
    architecture:
      text_config:
        num_local_experts: 16
        max_position_embeddings: 10485760
  maverick:
    hub: meta-llama/Llama-4-Maverick-17B-128E-Instruct
    hardware: # a block has 16B parameters, and every token passes through all of its experts
      pretrain: {instance: p6-b300.48xlarge}
      finetune: {instance: p6-b300.48xlarge}
      dpo: {instance: p6-b300.48xlarge}
      lora: {instance: p6-b200.48xlarge}
      grpo: {instance: p6-b200.48xlarge}
    architecture:
      text_config:
        num_local_experts: 128
        interleave_moe_layer_step: 2
        use_qk_norm: false
        max_position_embeddings: 1048576
