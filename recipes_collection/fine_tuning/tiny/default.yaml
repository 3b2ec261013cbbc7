# Tunes the model of the stage before on completions from Python's language reference. Offline.
trainer:
  max_steps: 30

model:
  optim:
    lr: 2e-3
  data:
    train_dir: builtin:python_reference_completions
