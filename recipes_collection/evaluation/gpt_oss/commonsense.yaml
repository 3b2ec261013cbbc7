# Zero-shot common-sense tasks for a model of the family gpt_oss.
defaults:
  - /evaluation/_suites/commonsense@_here_
