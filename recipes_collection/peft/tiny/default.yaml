# LoRA on the model of the stage before. Offline.
defaults:
  - /fine_tuning/tiny@_here_: default
  - _self_

model:
  optim:
    lr: 5e-3
  peft:
    peft_type: lora
