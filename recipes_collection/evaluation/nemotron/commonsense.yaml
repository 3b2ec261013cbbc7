# Zero-shot common-sense tasks for a model of the family nemotron.
defaults:
  - /evaluation/_suites/commonsense@_here_
