title: Llama 2
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt.
gated: true
architecture:
  model_type: llama
  vocab_size: 32000
  max_position_embeddings: 4096
  tie_word_embeddings: false

models:
  7b:
    hub: meta-llama/Llama-2-7b-hf
    instruct: meta-llama/Llama-2-7b-chat-hf
    also: [finetune_trn1, lora_trn1, finetune_trn2, lora_trn2]
    architecture:
      hidden_size: 4096
      intermediate_size: 11008
      num_hidden_layers: 32
      num_attention_heads: 32
      num_key_value_heads: 32
  13b:
    hub: meta-llama/Llama-2-13b-hf
    instruct: meta-llama/Llama-2-13b-chat-hf
    also: [lora_trn1, lora_trn2]
    architecture:
      hidden_size: 5120
      intermediate_size: 13824
      num_hidden_layers: 40
      num_attention_heads: 40
      num_key_value_heads: 40
  70b:
    hub: meta-llama/Llama-2-70b-hf
    instruct: meta-llama/Llama-2-70b-chat-hf
    also: [lora_trn1, lora_trn2]
    architecture:
      hidden_size: 8192
      intermediate_size: 28672
      num_hidden_layers: 80
      num_attention_heads: 64
      num_key_value_heads: 8
