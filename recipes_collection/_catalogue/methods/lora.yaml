title: LoRA
like: finetune
recipe:
  model:
    strategy: null # each GPU holds the whole frozen model
    optim:
      lr: 2e-4
    peft:
      peft_type: lora

hardware:
  - {billions: 4.1, instance: g5.xlarge}
  - {billions: 15, instance: g6e.xlarge}
  - {billions: 22, instance: p5.4xlarge}
  - {billions: 150, instance: p5.48xlarge, tokens: 32768, strategy: fsdp}
  - {billions: 410, instance: p5en.48xlarge, nodes: 2, tokens: 65536, strategy: fsdp}
  - {billions: 760, instance: p5en.48xlarge, nodes: 4, tokens: 131072, strategy: fsdp}
