title: Llama 3.1 and 3.2
source: >-
  litgpt/config.py in github.com/Lightning-AI/litgpt; that 1B and 3B tie their embeddings, tunix/models in
  github.com/google/tunix.
gated: true
architecture:
  model_type: llama
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: false

models:
  1b:
    hub: meta-llama/Llama-3.2-1B
    instruct: meta-llama/Llama-3.2-1B-Instruct
    also: [finetune_trn1, lora_trn1, finetune_trn2, lora_trn2]
    architecture:
      hidden_size: 2048
      intermediate_size: 8192
      num_hidden_layers: 16
      num_attention_heads: 32
      num_key_value_heads: 8
      tie_word_embeddings: true
  3b:
    hub: meta-llama/Llama-3.2-3B
    instruct: meta-llama/Llama-3.2-3B-Instruct
    also: [finetune_trn1, lora_trn1, finetune_trn2, lora_trn2]
    architecture:
      hidden_size: 3072
      intermediate_size: 8192
      num_hidden_layers: 28
      num_attention_heads: 24
      num_key_value_heads: 8
      tie_word_embeddings: true
  8b:
    hub: meta-llama/Llama-3.1-8B
    instruct: meta-llama/Llama-3.1-8B-Instruct
    also: [finetune_trn1, lora_trn1, finetune_trn2, lora_trn2]
    architecture:
      hidden_size: 4096
      intermediate_size: 14336
      num_hidden_layers: 32
      num_attention_heads: 32
      num_key_value_heads: 8
  70b:
    hub: meta-llama/Llama-3.1-70B
    instruct: meta-llama/Llama-3.1-70B-Instruct
    also: [lora_trn1, lora_trn2]
    architecture:
      hidden_size: 8192
      intermediate_size: 28672
      num_hidden_layers: 80
      num_attention_heads: 64
      num_key_value_heads: 8
  405b:
    hub: meta-llama/Llama-3.1-405B
    instruct: meta-llama/Llama-3.1-405B-Instruct
    architecture:
      hidden_size: 16384
      intermediate_size: 53248
      num_hidden_layers: 126
      num_attention_heads: 128
      num_key_value_heads: 8
