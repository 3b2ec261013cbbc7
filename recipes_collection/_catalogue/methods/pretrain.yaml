title: Pre-training from random weights
like: finetune
recipe:
  model:
    do_finetune: false
    optim:
      lr: 3e-4
      weight_decay: 0.1
      betas: [0.9, 0.95]
      sched:
        warmup_steps: 0.01
    data:
      fallback: # enough to try the job; a real corpus comes from the stage data_preparation
        path: Salesforce/wikitext
        subset: wikitext-103-raw-v1
        val_split: validation
        max_lost_share: 0.4 # a third of its rows are empty
