# A reward model from the model of the stage before, on made-up preferences. Offline.
trainer:
  max_steps: 150

model:
  train_batch_size: 16
  val_batch_size: 64
  optim:
    lr: 3e-3
  data:
    train_dir: builtin:python_reference_preferences
    val_share: 0.15
