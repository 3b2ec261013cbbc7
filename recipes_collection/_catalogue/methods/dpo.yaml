title: Preference tuning with DPO
like: finetune
instruct: true
recipe:
  model:
    fit_tokens_per_step: false # counts examples
    train_batch_size: 1
    max_context_width: 1024
    optim:
      lr: 1e-6
    data:
      fallback:
        path: trl-lib/ultrafeedback_binarized
  dpo:
    apply_chat_template: true
