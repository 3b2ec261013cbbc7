# Two small tasks of the harness on Python's language reference. Offline.
custom_tasks:
  reference_text:
    path: builtin:python_reference
    type: perplexity
    val_share: 0.05
  reference_completions:
    path: builtin:python_reference_completions
    type: generation
    val_share: 0.05
limit: 8
