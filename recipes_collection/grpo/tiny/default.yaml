# GRPO teaches the model of the stage before to use one of four words. Offline.
trainer:
  max_steps: 30
  log_every_n_steps: 1

model:
  train_batch_size: 32
  optim:
    lr: 2e-3
    sched:
      name: constant
  data:
    train_dir: builtin:python_reference_prompts

grpo:
  max_new_tokens: 12
  rewards: [pattern]
  pattern: \b(object|class|method|function)
