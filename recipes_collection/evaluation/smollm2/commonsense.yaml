# Zero-shot common-sense tasks for a model of the family smollm2.
defaults:
  - /evaluation/_suites/commonsense@_here_
