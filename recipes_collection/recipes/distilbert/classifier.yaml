# A classifier on DistilBERT, small enough for a laptop's CPU. Your texts and labels go in recipes.model.data.train_dir.
run:
  name: distilbert-classifier

trainer: # the two limits hold only for the built-in data
  max_steps: 30
  limit_val_batches: 16
  max_epochs: 3

model:
  fallback: distilbert/distilbert-base-uncased
  train_batch_size: 16
  optim:
    lr: 5e-5
  data:
    fallback: builtin:python_reference_labels
