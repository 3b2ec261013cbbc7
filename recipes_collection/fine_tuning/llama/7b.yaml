# The recipe llama/7b_finetune, as a stage that can follow others.
defaults:
  - /recipes/llama@_here_: 7b_finetune
  - _self_
