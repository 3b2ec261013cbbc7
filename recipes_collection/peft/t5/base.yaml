# LoRA on Flan-T5 base, with the word problems of GSM8K.
defaults:
  - /fine_tuning/t5@_here_: base
  - _self_

model:
  optim:
    lr: 2e-4
  peft:
    peft_type: lora
