# DPO on the model of the stage before, with made-up preferences. Offline.
trainer:
  max_steps: 40

model:
  train_batch_size: 16
  val_batch_size: 64
  optim:
    lr: 2e-3
  data:
    train_dir: builtin:python_reference_preferences
    val_share: 0.15
