title: Nemotron Mini and Nano 2
source: >-
  4B, Nemotron3Config4B in NVIDIA's NeMo, with the vocabulary of NemotronConfig in transformers; 9B, copies of its
  config.json in public repositories, which agree.
architecture:
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false

models:
  4b:
    hub: nvidia/Nemotron-Mini-4B-Instruct
    traits: [large_vocabulary]
    architecture:
      model_type: nemotron
      vocab_size: 256000
      hidden_size: 3072
      intermediate_size: 9216
      num_hidden_layers: 32
      num_attention_heads: 24
      max_position_embeddings: 4096
  9b:
    hub: nvidia/NVIDIA-Nemotron-Nano-9B-v2-Base
    instruct: nvidia/NVIDIA-Nemotron-Nano-9B-v2
    adapted:
      model:
        peft:
          target_modules: [q_proj, k_proj, v_proj, o_proj, in_proj, up_proj, down_proj] # PEFT refuses out_proj
    architecture:
      model_type: nemotron_h
      hybrid_override_pattern: M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-
      vocab_size: 131072
      hidden_size: 4480
      intermediate_size: 15680
      num_attention_heads: 40
      mamba_num_heads: 128
      mamba_head_dim: 80
      ssm_state_size: 128
      n_groups: 8
      max_position_embeddings: 131072
