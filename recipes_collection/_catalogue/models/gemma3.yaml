title: Gemma 3
source: >-
  tunix/models/gemma3 in github.com/google/tunix, and litgpt/config.py in github.com/Lightning-AI/litgpt; the tower,
  hf_model_configs.py in github.com/AI-Hypercomputer/maxtext; the vocabulary from 4B, the config's default in
  transformers.
gated: true
traits: [large_vocabulary]
architecture:
  tie_word_embeddings: true

models:
  270m:
    hub: google/gemma-3-270m
    instruct: google/gemma-3-270m-it
    architecture:
      model_type: gemma3_text
      vocab_size: 262144
      hidden_size: 640
      intermediate_size: 2048
      num_hidden_layers: 18
      num_attention_heads: 4
      num_key_value_heads: 1
      head_dim: 256
      sliding_window: 512
      max_position_embeddings: 32768
  1b:
    hub: google/gemma-3-1b-pt
    instruct: google/gemma-3-1b-it
    architecture:
      model_type: gemma3_text
      vocab_size: 262144
      hidden_size: 1152
      intermediate_size: 6912
      num_hidden_layers: 26
      num_attention_heads: 4
      num_key_value_heads: 1
      head_dim: 256
      sliding_window: 512
      max_position_embeddings: 32768
  4b:
    hub: google/gemma-3-4b-pt
    instruct: google/gemma-3-4b-it
    architecture:
      model_type: gemma3
      text_config:
        vocab_size: 262208
        hidden_size: 2560
        intermediate_size: 10240
        num_hidden_layers: 34
        num_attention_heads: 8
        num_key_value_heads: 4
        head_dim: 256
        sliding_window: 1024
        max_position_embeddings: 131072
      vision_config: &siglip
        hidden_size: 1152
        intermediate_size: 4304
        num_hidden_layers: 27
        num_attention_heads: 16
        image_size: 896
        patch_size: 14
        vision_use_head: false
  12b:
    hub: google/gemma-3-12b-pt
    instruct: google/gemma-3-12b-it
    architecture:
      model_type: gemma3
      text_config:
        vocab_size: 262208
        hidden_size: 3840
        intermediate_size: 15360
        num_hidden_layers: 48
        num_attention_heads: 16
        num_key_value_heads: 8
        head_dim: 256
        sliding_window: 1024
        max_position_embeddings: 131072
      vision_config: *siglip
  27b:
    hub: google/gemma-3-27b-pt
    instruct: google/gemma-3-27b-it
    architecture:
      model_type: gemma3
      text_config:
        vocab_size: 262208
        hidden_size: 5376
        intermediate_size: 21504
        num_hidden_layers: 62
        num_attention_heads: 32
        num_key_value_heads: 16
        head_dim: 128
        sliding_window: 1024
        max_position_embeddings: 131072
      vision_config: *siglip
