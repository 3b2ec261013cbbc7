# The first shard of the Pile (Gao et al., 2020), with the tokenizer of T5. pile.shards=0-29 takes all.
pile:
  shards: 0
tokenizer:
  name_or_path: google-t5/t5-small
sequence_length: 512
