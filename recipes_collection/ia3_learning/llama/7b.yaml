# IA3 on Llama 2 7B. Each GPU holds the whole frozen model.
defaults:
  - /recipes/llama@_here_: 7b_finetune
  - _self_

run:
  name: llama-7b-ia3

model:
  strategy: null
  optim:
    lr: 3e-3
  peft:
    peft_type: ia3
