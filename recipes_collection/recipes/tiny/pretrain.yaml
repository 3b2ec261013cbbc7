# A two-layer Llama, trained from scratch on Python's language reference. Offline; seconds on a CPU.
run:
  name: tiny

trainer:
  max_steps: 120

model:
  architecture:
    model_type: llama
    vocab_size: 1024 # of the tokenizer that is trained on the fly; prepared data brings its own
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
    max_position_embeddings: 2048
    tie_word_embeddings: false
    initializer_range: 0.1 # so narrow a model learns slowly from the usual 0.02
  train_batch_size: 8
  max_context_width: 64
  optim:
    lr: 1e-2
    betas: [0.9, 0.95]
    sched:
      warmup_steps: 0.1
  data:
    fallback: builtin:python_reference
