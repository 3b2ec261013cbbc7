# Zero-shot common-sense tasks for a model of the family glm.
defaults:
  - /evaluation/_suites/commonsense@_here_
