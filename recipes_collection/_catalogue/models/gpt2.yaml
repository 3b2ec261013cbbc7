title: GPT-2
source: >-
  model.py in github.com/karpathy/nanoGPT.
recipe:
  model:
    max_context_width: 1024
    data:
      fallback:
        max_lost_share: 0.7 # at this width, many of the default chats are cut
architecture:
  model_type: gpt2
  vocab_size: 50257
  n_positions: 1024

models:
  124m:
    hub: openai-community/gpt2
    architecture:
      n_embd: 768
      n_layer: 12
      n_head: 12
  355m:
    hub: openai-community/gpt2-medium
    architecture:
      n_embd: 1024
      n_layer: 24
      n_head: 16
  774m:
    hub: openai-community/gpt2-large
    architecture:
      n_embd: 1280
      n_layer: 36
      n_head: 20
  1.5b:
    hub: openai-community/gpt2-xl
    architecture:
      n_embd: 1600
      n_layer: 48
      n_head: 25
