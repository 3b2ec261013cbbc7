# Zero-shot common-sense tasks for a model of the family phi4.
defaults:
  - /evaluation/_suites/commonsense@_here_
