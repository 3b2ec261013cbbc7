# PPO on SmolLM2-135M-Instruct, with the prompts of UltraFeedback and the reward model of the stage before.
run:
  name: smollm2-135m-ppo

trainer:
  log_every_n_steps: 1

model:
  fallback: HuggingFaceTB/SmolLM2-135M-Instruct
  train_batch_size: 8
  max_context_width: 768
  optim:
    lr: 3e-6
  data:
    fallback: trl-lib/ultrafeedback-prompt

ppo:
  apply_chat_template: true
  episodes: 10000
  max_new_tokens: 256
  temperature: 0.7
  missing_eos_penalty: 1
