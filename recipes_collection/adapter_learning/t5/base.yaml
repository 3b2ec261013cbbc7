# Bottleneck adapters on Flan-T5 base, with the word problems of GSM8K.
defaults:
  - /fine_tuning/t5@_here_: base
  - _self_

model:
  optim:
    lr: 3e-4
  peft:
    peft_type: bottleneck
