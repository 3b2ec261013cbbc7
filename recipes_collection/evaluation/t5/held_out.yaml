# Loss, exact match and ROUGE for the family t5, beside the base model.
defaults:
  - /evaluation/_suites/adapted@_here_
