# Zero-shot common-sense tasks for a model of the family olmo3.
defaults:
  - /evaluation/_suites/commonsense@_here_
