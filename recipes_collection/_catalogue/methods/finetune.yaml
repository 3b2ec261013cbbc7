title: Full fine-tuning
recipe:
  model:
    strategy: fsdp # over all GPUs of the job, however many there are
    activation_checkpointing: auto
    tokens_per_step: 16384 # or more, to give each GPU of the hardware below a full pass
    fit_tokens_per_step: true
    train_batch_size: 2 # where the batch is counted in examples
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
  - {billions: 9, instance: p4d.24xlarge, tokens: 32768}
  - {billions: 22, instance: p5.48xlarge, tokens: 32768}
  - {billions: 42, instance: p5.48xlarge, nodes: 2, tokens: 65536}
  - {billions: 75, instance: p5.48xlarge, nodes: 4, tokens: 131072}
  - {billions: 150, instance: p5.48xlarge, nodes: 8, tokens: 131072, batch: 1}
  - {billions: 410, instance: p5en.48xlarge, nodes: 16, tokens: 262144, batch: 1}
  - {billions: 760, instance: p6-b300.48xlarge, nodes: 16, tokens: 262144, batch: 1}
