# PPO on the model and the reward model of the stages before. Offline.
trainer:
  max_steps: 30
  log_every_n_steps: 1

model:
  train_batch_size: 16
  optim:
    lr: 1e-3
    sched:
      name: constant
  data:
    train_dir: builtin:python_reference_prompts

ppo:
  rollout_size: 32
  epochs: 2
  max_new_tokens: 12
  kl_coef: 0.2
