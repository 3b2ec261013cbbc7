title: LoRA on Trainium2
like: lora_trn1
hardware:
  - {billions: 15, instance: trn2.48xlarge}
  - {billions: 75, instance: trn2.48xlarge, tensor_degree: 32}
