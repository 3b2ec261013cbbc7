# The first shard of the Pile (Gao et al., 2020), with the tokenizer of BERT. pile.shards=0-29 takes all.
pile:
  shards: 0
tokenizer:
  name_or_path: google-bert/bert-base-uncased
sequence_length: 512
