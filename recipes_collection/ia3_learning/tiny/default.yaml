# IA3 on the model of the stage before. Offline.
defaults:
  - /fine_tuning/tiny@_here_: default
  - _self_

model:
  optim:
    lr: 3e-2
  peft:
    peft_type: ia3
