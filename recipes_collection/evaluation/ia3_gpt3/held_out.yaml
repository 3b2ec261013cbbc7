# Loss, exact match and ROUGE for the family ia3_gpt3, beside the base model.
defaults:
  - /evaluation/_suites/adapted@_here_
