# Zero-shot common-sense tasks for a model of the family gpt2.
defaults:
  - /evaluation/_suites/commonsense@_here_
