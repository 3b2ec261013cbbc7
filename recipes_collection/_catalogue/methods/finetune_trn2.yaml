title: Full fine-tuning on Trainium2
like: finetune_trn1
hardware:
  - {billions: 9, instance: trn2.48xlarge}
