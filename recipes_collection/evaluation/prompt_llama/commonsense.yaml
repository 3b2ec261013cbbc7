# Zero-shot common-sense tasks for a llama model, with and without its learned prompt.
defaults:
  - /evaluation/_suites/commonsense@_here_
  - _self_

compare_with_base: true
