# Full fine-tuning of Llama 2 7B, sharded over all GPUs of the job, however many there are.
run:
  name: llama-7b-finetune
  default_instance_type: p4d.24xlarge
  runs_on: [gpu]

model:
  hf_model_name_or_path: meta-llama/Llama-2-7b-hf
  gated_models: [meta-llama/Llama-2-7b-hf]
  architecture:
    name_or_path: meta-llama/Llama-2-7b-hf
    model_type: llama
    vocab_size: 32000
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 32
    max_position_embeddings: 4096
    tie_word_embeddings: false
  strategy: fsdp
  activation_checkpointing: true
  train_batch_size: 2
  max_context_width: 2048
  optim:
    lr: 2e-5
  data:
    fallback:
      path: trl-lib/Capybara
      val_split: test
