# LoRA on Llama 2 7B. Each GPU holds the whole frozen model.
defaults:
  - /recipes/llama@_here_: 7b_finetune
  - _self_

run:
  name: llama-7b-lora

model:
  strategy: null
  optim:
    lr: 2e-4
  peft:
    peft_type: lora
