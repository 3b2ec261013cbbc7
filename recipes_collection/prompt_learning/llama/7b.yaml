# Prompt tuning on Llama 2 7B. Each GPU holds the whole frozen model.
defaults:
  - /recipes/llama@_here_: 7b_finetune
  - _self_

run:
  name: llama-7b-prompt

model:
  strategy: null
  optim:
    lr: 1e-2
  peft:
    peft_type: prompt_tuning
