title: Full fine-tuning
recipe:
  model:
    strategy: fsdp # over all GPUs of the job, however many there are
    activation_checkpointing: true
    train_batch_size: 2
    max_context_width: 2048
    optim:
      lr: 2e-5
    data:
      fallback:
        path: trl-lib/Capybara
        val_split: test
        max_lost_share: 0.25 # its longest chats are cut

# The first row whose billions of parameters suffice.
hardware:
  - {billions: 0.6, instance: g5.xlarge}
  - {billions: 2, instance: g5.12xlarge}
  - {billions: 9, instance: p4d.24xlarge}
  - {billions: 22, instance: p5.48xlarge}
  - {billions: 42, instance: p5.48xlarge, nodes: 2}
  - {billions: 75, instance: p5.48xlarge, nodes: 4}
  - {billions: 150, instance: p5.48xlarge, nodes: 8, batch: 1}
  - {billions: 410, instance: p5en.48xlarge, nodes: 16, batch: 1}
