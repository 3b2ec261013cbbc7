# The first shard of the Pile (Gao et al., 2020), with the tokenizer of GPT-2 and GPT-3. pile.shards=0-29 takes all.
pile:
  shards: 0
tokenizer:
  name_or_path: openai-community/gpt2
sequence_length: 2048
