title: RWKV-4
source: >-
  models/rwkv/convert_rwkv_checkpoint_to_hf.py in github.com/huggingface/transformers.
recipe:
  model:
    max_context_width: 1024
    data:
      fallback:
        max_lost_share: 0.7 # at this width, many of the default chats are cut
architecture:
  model_type: rwkv
  vocab_size: 50277
  context_length: 1024

models:
  169m:
    hub: RWKV/rwkv-4-169m-pile
    architecture:
      hidden_size: 768
      num_hidden_layers: 12
  430m:
    hub: RWKV/rwkv-4-430m-pile
    architecture:
      hidden_size: 1024
      num_hidden_layers: 24
  1.5b:
    hub: RWKV/rwkv-4-1b5-pile
    architecture:
      hidden_size: 2048
      num_hidden_layers: 24
  3b:
    hub: RWKV/rwkv-4-3b-pile
    architecture:
      hidden_size: 2560
      num_hidden_layers: 32
  7b:
    hub: RWKV/rwkv-4-7b-pile
    architecture:
      hidden_size: 4096
      num_hidden_layers: 32
  14b:
    hub: RWKV/rwkv-4-14b-pile
    architecture:
      hidden_size: 5120
      num_hidden_layers: 40
