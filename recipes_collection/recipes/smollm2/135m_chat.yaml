# LoRA on SmolLM2-135M-Instruct that learns a small table of questions and answers by heart, on a laptop's CPU.
run:
  name: smollm2-135m-chat

trainer: # the two limits hold only for the built-in data
  max_steps: 30
  limit_val_batches: 16
  max_epochs: 20

model:
  fallback: HuggingFaceTB/SmolLM2-135M-Instruct
  architecture:
    name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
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
  max_context_width: 1024
  optim:
    lr: 1e-3
  peft:
    peft_type: lora
  data:
    fallback: builtin:python_reference_chat
