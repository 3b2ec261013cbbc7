# DPO on SmolLM2-135M-Instruct, with the preferences of UltraFeedback.
run:
  name: smollm2-135m-dpo

model:
  fallback: HuggingFaceTB/SmolLM2-135M-Instruct
  train_batch_size: 2
  max_context_width: 1024
  optim:
    lr: 1e-6
  data:
    fallback:
      path: trl-lib/ultrafeedback_binarized
      val_split: test
      max_lost_share: 0.25 # its longest pairs are cut

dpo:
  apply_chat_template: true
