# The first shard of the Pile (Gao et al., 2020), with the tokenizer of Llama 2. pile.shards=0-29 takes all.
pile:
  shards: 0
tokenizer:
  name_or_path: meta-llama/Llama-2-7b-hf
sequence_length: 4096
