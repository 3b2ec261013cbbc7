# Loss, exact match and ROUGE for the family peft_llama, beside the base model.
defaults:
  - /evaluation/_suites/adapted@_here_
