title: GRPO with LoRA
instruct: true
recipe:
  trainer:
    max_steps: 500
    limit_val_batches: 16
    accumulate_grad_batches: 8 # whole groups of 8 completions, on any number of GPUs
  model:
    activation_checkpointing: true
    train_batch_size: 2
    max_context_width: 1024
    optim:
      lr: 1e-5
    peft:
      peft_type: lora
    data:
      fallback:
        path: openai/gsm8k
        subset: main
        val_split: test
        columns: {prompt: question}
  grpo:
    apply_chat_template: true
    max_new_tokens: 512
    rewards: [number]

hardware:
  - {billions: 4.1, instance: g5.xlarge}
  - {billions: 10, instance: g6e.xlarge}
  - {billions: 22, instance: p5.4xlarge}
  - {billions: 48, instance: p5en.48xlarge}
  - {billions: 150, instance: p5en.48xlarge, strategy: fsdp}
  - {billions: 410, instance: p5en.48xlarge, nodes: 4, strategy: fsdp}
  - {billions: 760, instance: p5en.48xlarge, nodes: 8, strategy: fsdp}
