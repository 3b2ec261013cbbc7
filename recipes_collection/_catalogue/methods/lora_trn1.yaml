title: LoRA on Trainium
like: finetune_trn1
recipe:
  model:
    optim:
      lr: 2e-4
    peft:
      peft_type: lora

hardware:
  - {billions: 15, instance: trn1.32xlarge}
  - {billions: 75, instance: trn1.32xlarge, tensor_degree: 32}
