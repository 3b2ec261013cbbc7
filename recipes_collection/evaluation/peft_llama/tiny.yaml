# Loss, exact match and ROUGE on a few held-out sentences of Python's language reference. Offline.
data:
  train_dir: builtin:python_reference_completions
compare_with_base: true
max_new_tokens: 16
limit: 16
