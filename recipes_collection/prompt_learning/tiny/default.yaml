# Prompt tuning on the model of the stage before. Offline.
defaults:
  - /fine_tuning/tiny@_here_: default
  - _self_

model:
  optim:
    lr: 2e-2
  peft:
    peft_type: prompt_tuning
