# Loss, exact match and ROUGE for the family ia3_t5, beside the base model.
defaults:
  - /evaluation/_suites/adapted@_here_
