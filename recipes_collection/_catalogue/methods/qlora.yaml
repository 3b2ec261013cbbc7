title: LoRA on 4-bit weights
like: lora
recipe:
  model:
    peft:
      peft_type: qlora_4bit

hardware:
  - {billions: 10, instance: g5.xlarge}
  - {billions: 42, instance: g6e.xlarge}
  - {billions: 75, instance: p5.4xlarge}
  - {billions: 410, instance: p6-b300.48xlarge, batch: 1}
