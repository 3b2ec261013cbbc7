title: Full fine-tuning on Trainium
device: trainium
recipe:
  trainer:
    accumulate_grad_batches: 4
  model:
    tensor_model_parallel_degree: 8
    attn_implementation: flash_attention_2
    activation_checkpointing: true
    train_batch_size: 1
    max_context_width: 2048
    optim:
      lr: 2e-5
    data:
      fallback:
        path: trl-lib/Capybara
        max_lost_share: 0.25 # its longest chats are cut

hardware:
  - {billions: 9, instance: trn1.32xlarge}
