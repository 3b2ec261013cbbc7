# A reward model from SmolLM2-135M-Instruct, on the preferences of UltraFeedback.
run:
  name: smollm2-135m-reward

model:
  fallback: HuggingFaceTB/SmolLM2-135M-Instruct
  train_batch_size: 4
  max_context_width: 1024
  optim:
    lr: 2e-5
  data:
    fallback:
      path: trl-lib/ultrafeedback_binarized
      val_split: test
      max_lost_share: 0.25 # its longest pairs are cut

rm:
  apply_chat_template: true
