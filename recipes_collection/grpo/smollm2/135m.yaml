# GRPO on SmolLM2-135M-Instruct, rewarded for the right number in the word problems of GSM8K.
run:
  name: smollm2-135m-grpo

trainer:
  max_steps: 500
  limit_val_batches: 16

model:
  fallback: HuggingFaceTB/SmolLM2-135M-Instruct
  train_batch_size: 8
  max_context_width: 768
  optim:
    lr: 3e-6
  data:
    fallback:
      path: openai/gsm8k
      subset: main
      val_split: test
      columns: {prompt: question}

grpo:
  apply_chat_template: true
  rewards: [number]
