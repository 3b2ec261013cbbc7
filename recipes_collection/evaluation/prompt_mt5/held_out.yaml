# Loss, exact match and ROUGE for the family prompt_mt5, beside the base model.
defaults:
  - /evaluation/_suites/adapted@_here_
