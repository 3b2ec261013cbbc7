# LoRA on SmolLM2-135M, small enough for a laptop's CPU. Your own data goes in recipes.model.data.train_dir.
run:
  name: smollm2-135m-lora

trainer: # the two limits hold only for the built-in data
  max_steps: 30
  log_every_n_steps: 5
  limit_val_batches: 16

model:
  fallback: HuggingFaceTB/SmolLM2-135M
  architecture:
    name_or_path: HuggingFaceTB/SmolLM2-135M
    model_type: llama
    vocab_size: 49152
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    max_position_embeddings: 8192
    tie_word_embeddings: true
  train_batch_size: 4
  max_context_width: 512
  optim:
    lr: 5e-4
  peft:
    peft_type: lora
    rank: 8
  data:
    fallback: builtin:python_reference_completions
