title: BERT
source: >-
  The README of github.com/google-research/bert; vocabulary, positions and the fourfold inner width, the
  defaults of BertConfig in transformers.
traits: [not_causal]
architecture:
  model_type: bert
  vocab_size: 30522
  max_position_embeddings: 512

models:
  base:
    hub: google-bert/bert-base-uncased
    architecture:
      hidden_size: 768
      intermediate_size: 3072
      num_hidden_layers: 12
      num_attention_heads: 12
  large:
    hub: google-bert/bert-large-uncased
    architecture:
      hidden_size: 1024
      intermediate_size: 4096
      num_hidden_layers: 24
      num_attention_heads: 16
